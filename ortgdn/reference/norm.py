"""The gated RMS norm."""

import numpy as np

from ortgdn.reference.elementwise import Array, Float64, activate, widen


def gated_rms_norm(
    X: Array, scale: Array, gate: Array, *, activation: str = "silu", epsilon: float = 1e-5
) -> Float64:
    """Returns `Y`."""
    x = widen(X).reshape(-1, scale.size)
    normalized = (
        x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * widen(scale).ravel()
    )
    y: Float64 = normalized.reshape(X.shape) * activate(widen(gate), activation)
    return y
