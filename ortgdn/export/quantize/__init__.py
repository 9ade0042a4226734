"""Weights in the layout of `MatMulNBits` and `QMoE`: which scheme each gets, and its rounding."""
