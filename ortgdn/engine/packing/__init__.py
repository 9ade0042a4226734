"""The packing pass, which derives the engine's step graph from a decoder.

Everything but attention and the mixer works token by token. So the step graph is the decoder run as
one long row, with those two swapped for forms that know where each request starts.
"""

from ortgdn.engine.packing.step import PackingPass, PackingResult

__all__ = ["PackingPass", "PackingResult"]
