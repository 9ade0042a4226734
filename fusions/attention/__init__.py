"""Softmax attention with its head norms, rotation and gate, as one `GatedAttention` node."""
