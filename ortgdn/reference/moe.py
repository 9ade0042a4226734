"""The mixture-of-experts block."""

import numpy as np

from ortgdn.arrays import Array
from ortgdn.reference.elementwise import Float64, sigmoid, widen
from ortgdn.reference.matrices import matrices_of, swiglu
from ortgdn.reference.norm import rms_norm


def experts(
    input: Array,
    gain: Array | None,
    residual: Array | None,
    *matrices: Array | None,
    k: int,
    normalize_routing_weights: int = 0,
    epsilon: float = 1e-6,
    accuracy_level: int = 0,
    fp8_scales: str = "none",
    fp8_activations: int = 0,
) -> Float64:
    """Returns `output`. Nothing is rounded."""
    router, gate_up, down, *shared = matrices_of(matrices, fp8_scales)
    x = rms_norm(input, gain, epsilon).reshape(-1, input.shape[-1])
    logits = router.times(x)
    chosen = np.argsort(-logits, axis=-1, kind="stable")[:, :k]
    likelihoods = np.exp(logits - logits.max(axis=-1, keepdims=True))
    weights = np.take_along_axis(likelihoods, chosen, axis=-1)
    weights /= (weights if normalize_routing_weights else likelihoods).sum(axis=-1, keepdims=True)

    output = np.zeros_like(x)
    for expert in np.unique(chosen):
        tokens, ranks = np.nonzero(chosen == expert)
        hidden = swiglu(x[tokens], [gate_up.expert(expert).alternate(i) for i in (0, 1)])
        output[tokens] += weights[tokens, ranks, None] * down.expert(expert).times(hidden)
    if shared:
        shared_router, shared_down, *shared_gate_up = shared
        output += sigmoid(shared_router.times(x)) * shared_down.times(swiglu(x, shared_gate_up))
    return output.reshape(input.shape) + (0 if residual is None else widen(residual))
