"""The pass that makes `StreamMix` nodes. `reading` and `spelled` find them."""
