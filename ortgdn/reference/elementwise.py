"""Widening to float64, and the scalar functions that the ops share."""

import numpy as np
from numpy.typing import NDArray

from ortgdn.arrays import Array

Float64 = NDArray[np.float64]


def widen(x: Array) -> Float64:
    """A float64 copy."""
    return x.astype(np.float64)


def softplus(x: Float64) -> Float64:
    return np.logaddexp(0.0, x)


def sigmoid(x: Float64) -> Float64:
    small = np.exp(-np.abs(x))  # which cannot overflow
    share: Float64 = np.where(x < 0, small, 1) / (1 + small)
    return share


def activate(x: Float64, activation: str) -> Float64:
    match activation:
        case "none":
            return x
        case "sigmoid":
            return sigmoid(x)
        case "silu" | "swish":
            return x * sigmoid(x)
    raise ValueError(f"unknown activation {activation!r}")


def l2_normalize(x: Float64, epsilon: float, min_norm: float = 0.0) -> Float64:
    norm = np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + epsilon)
    unit: Float64 = x / np.maximum(norm, min_norm)
    return unit
