"""What a `MoE` or `QMoE` node computes, where that depends on the provider and not on the schema.

Only the CPU has a float `QMoE`, so it runs one in any session. Both providers run one in float16.
`device="cuda"` tells which is meant; `"cpu"` does not, because it is also the default.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.products.matrices import KernelMatrix, Layout
from ortgdn.graph.dtypes import FLOAT
from ortgdn.graph.matching import literal
from ortgdn.graph.streamed import read
from ortgdn.runtime import Device

_FOR_CUDA = "if it is for CUDA, fuse it with --device cuda"


def normalises(node: ir.Node, dtype: ir.DataType, device: Device) -> bool:
    """Whether the chosen experts' weights add up to one. On the CPU, a `QMoE`'s always do."""
    if node.attributes.get_int("normalize_routing_weights", 0) == 1:
        return True
    if node.op_type == "QMoE" and dtype != FLOAT and device != "cuda":
        raise DeclinedError(f"only CUDA obeys its normalize_routing_weights=0: {_FOR_CUDA}")
    return node.op_type == "QMoE" and dtype == FLOAT


def layout_of(node: ir.Node, dtype: ir.DataType, device: Device) -> Layout:
    """Unless a `QMoE` says that its codes are raw, each provider takes them in its own layout."""
    prepacked = node.attributes.get_int("weights_prepacked", -1)
    if node.op_type == "MoE" or prepacked == 0 or (prepacked, dtype) == (-1, FLOAT):
        return Layout.ROWS
    if dtype == FLOAT or prepacked not in (-1, 1):
        raise DeclinedError(f"its weights_prepacked is {prepacked}")
    if device != "cuda":
        raise DeclinedError(f"its weights may be prepacked: {_FOR_CUDA}")
    return Layout.PREPACKED


def require_no_ties(router: KernelMatrix) -> None:
    """Of experts with equal logits the CPU takes the higher, and `Experts` the lower."""
    parts = [literal(value) for value in (router.weight, router.scales, router.zero_points)]
    arrays = [read(part) for part in parts if part is not None]
    arrays = [each.T if router.layout is Layout.COLUMNS else each for each in arrays]
    count = router.form.rows
    arrays = arrays[:1] if router.form.tiling and len(arrays[1]) < count else arrays
    rows = np.hstack(
        [np.frombuffer(each.tobytes(), np.uint8).reshape(count, -1) for each in arrays]
    )
    if len({row.tobytes() for row in rows}) < count:
        raise DeclinedError("its router has equal rows, and kernels differ in which they choose")


def require_read_rightly(matrices: Sequence[KernelMatrix], device: Device) -> None:
    """CUDA's `QMoE` takes 4-bit zero points as one run, though each row's start on a byte."""
    forms = [matrix.form for matrix in matrices]
    runs_there = device == "cuda" and matrices[0].dtype != FLOAT
    # With other sizes it computes nothing at all, so there is nothing to keep.
    if runs_there and all(form.columns % 64 == 0 for form in forms):
        for form in forms:
            if form.bits == 4 and form.has_zero_points and form.columns // form.block_size % 2:
                raise DeclinedError("CUDA's QMoE misreads zero points for an odd number of blocks")
