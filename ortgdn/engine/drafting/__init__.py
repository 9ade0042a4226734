"""Speculative decoding: the drafters, and how much to ask of them."""
