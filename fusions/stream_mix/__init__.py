"""The pass that makes `StreamMix` nodes: `reading` finds them, and `fallback` is the way back."""
