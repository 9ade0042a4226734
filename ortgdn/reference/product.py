"""The projection op."""

from ortgdn.arrays import Array
from ortgdn.reference.elementwise import Float64, widen
from ortgdn.reference.matrices import matrices_of, swiglu
from ortgdn.reference.norm import rms_norm


def projection(
    input: Array,
    gain: Array | None,
    residual: Array | None,
    *matrices: Array | None,
    epsilon: float = 1e-6,
    activation: str = "none",
    accuracy_level: int = 0,
    fp8_scales: str = "none",
    fp8_activations: int = 0,
) -> tuple[Float64, ...]:
    """Returns one output for each matrix, or the one of `swiglu`. Nothing is rounded."""
    x, given = rms_norm(input, gain, epsilon), matrices_of(matrices, fp8_scales)
    if activation == "swiglu":
        return (swiglu(x, given),)
    outputs = tuple(matrix.times(x) for matrix in given)
    return outputs if residual is None else (outputs[0] + widen(residual),)
