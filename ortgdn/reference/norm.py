"""The RMS norm, and its gated op."""

import numpy as np

from ortgdn.arrays import Array
from ortgdn.reference.elementwise import Float64, activate, widen


def rms_norm(x: Array, gain: Array | None, epsilon: float) -> Float64:
    """Along the last axis. Without `gain`, nothing is normalised."""
    wide = widen(x)
    if gain is None:
        return wide
    y: Float64 = wide / np.sqrt(np.mean(wide**2, axis=-1, keepdims=True) + epsilon) * widen(gain)
    return y


def gated_rms_norm(
    X: Array, scale: Array, gate: Array, *, activation: str = "silu", epsilon: float = 1e-5
) -> Float64:
    """Returns `Y`."""
    normalized = rms_norm(X.reshape(-1, scale.size), scale.ravel(), epsilon)
    y: Float64 = normalized.reshape(X.shape) * activate(widen(gate), activation)
    return y
