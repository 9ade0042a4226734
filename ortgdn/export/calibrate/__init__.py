"""The calibrated int4: rounding that knows each matrix's inputs, and bits that go where they gain.

`text` or `writing` gives the tokens. `calibration` passes them through the exporter's own graph, a
block at a time: `sections` runs its nodes, and `units` its matrices, in float. `candidates` rounds
each matrix in every scheme, `head` measures what that costs, and `budget` chooses.
"""
