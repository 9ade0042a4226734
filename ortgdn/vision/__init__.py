"""From images and videos to the rows that stand for them in a prompt.

A *picture* is what the vision tower sees at once: an image, or a pair of a video's frames.
"""
