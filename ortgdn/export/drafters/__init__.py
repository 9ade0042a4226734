"""Drafters that read the target's hidden states: its own MTP head, and DFlash.

Only the engine runs their graphs, which therefore take packed tokens; its `drafting/heads.py` says
what it feeds them. A weight that an earlier graph holds is an input of the same name.
"""
