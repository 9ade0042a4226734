"""The packing pass, which derives the engine's step graph from a decoder.

The step graph is the decoder run on the tokens of all requests as one long row. That is right if
every node treats each token alone, but for the ops that declare states: those are told where each
request starts, and get pools. `trace` shows that a decoder is of this kind, and `step` rewrites it.
"""
