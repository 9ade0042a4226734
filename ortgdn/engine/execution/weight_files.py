"""Where the runtime finds the weights of a graph that exists only in memory."""

import os
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ortgdn.modelfile.tensors import external
from ortgdn.runtime import require_utf8

_LARGEST_INLINE_BYTES = 2**16


def _rewritten(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    """The large weights that a pass has made, and that no file holds."""
    return {
        value: tensor
        for value in model.graph.initializers.values()
        if (tensor := value.const_value)
        and not isinstance(tensor, ir.ExternalTensor)
        and tensor.nbytes > _LARGEST_INLINE_BYTES
    }


def lend_rewritten(model: ir.Model, options: ort.SessionOptions) -> dict[ir.Value, ort.OrtValue]:
    """Have the runtime copy them from memory. Keep the result until the session is made.

    On Windows no temporary file will do: it may be on another drive than the model, where no
    relative location leads, and it cannot be deleted while it is mapped.
    """
    lent = {}
    for value, tensor in _rewritten(model).items():
        if size := tensor.dtype.bitwidth // 8:  # no pass makes a tensor of half bytes
            data = np.frombuffer(tensor.tobytes(), f"u{size}").reshape(tensor.shape.numpy())
            lent[value] = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(data, int(tensor.dtype))
            options.add_external_initializers([str(value.name)], [lent[value]])
            value.const_value = external(tensor, Path("in memory"), 0)
    return lent


def place_weights(model: ir.Model, scratch: Path, lent: Collection[ir.Value]) -> str:
    """Make every weight's location relative to one folder, and return that.

    Weights stay in the model's files, except those that a pass rewrote, which go to `scratch`.
    """
    values = (value for value in model.graph.initializers.values() if value not in lent)
    weights = {value: value.const_value for value in values if value.const_value}
    if rewritten := _rewritten(model):
        written = ir.external_data.convert_tensors_to_external(
            [*rewritten.values()], scratch, "data"
        )
        weights.update(zip(rewritten, written, strict=True))
    stored = {value: t for value, t in weights.items() if isinstance(t, ir.ExternalTensor)}
    for tensor in stored.values():
        require_utf8(tensor.path)
    root = os.path.commonpath([Path(t.path).parent for t in stored.values()] or [scratch])
    for value, tensor in stored.items():
        location = os.path.relpath(tensor.path, root)
        value.const_value = external(tensor, Path(location), tensor.offset or 0)
    return root
