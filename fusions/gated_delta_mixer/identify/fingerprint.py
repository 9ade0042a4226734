"""Telling cutouts that differ only in their names and weights."""

import hashlib
from collections.abc import Iterable

import onnx

from ortgdn.arrays import Array
from ortgdn.fusions.gated_delta_mixer.identify.cutout import walk
from ortgdn.graph.dtypes import FLOAT


def fingerprint(model: onnx.ModelProto) -> tuple[bytes, list[Array]]:
    """A hash of all but the names and the tensors that could be weights, and those tensors."""
    vectors = []
    digest = hashlib.sha256()
    numbers: dict[str, int] = {"": 0}

    def add(*facts: object, names: Iterable[str] = ()) -> None:
        numbered = [numbers.setdefault(name, len(numbers)) for name in names]
        digest.update(repr((facts, numbered)).encode())

    def add_tensor(tensor: onnx.TensorProto) -> None:
        array = onnx.numpy_helper.to_array(tensor)
        is_vector_or_taps = array.squeeze().ndim == 1 or (array.ndim == 3 and array.shape[1] == 1)
        is_weight = tensor.data_type == FLOAT and array.size > 1 and is_vector_or_taps
        add(tensor.data_type, array.shape, None if is_weight else array.tobytes())
        if is_weight:
            vectors.append(array)

    for item in (model.graph, *walk(model.graph.node)):
        if isinstance(item, onnx.GraphProto):
            add(names=[v.name for v in (*item.input, *item.initializer, *item.output)])
            for tensor in item.initializer:
                add_tensor(tensor)
            continue
        add(item.domain, item.op_type, item.overload, names=[*item.input, "", *item.output])
        for attribute in item.attribute:
            if attribute.HasField("t"):
                add_tensor(attribute.t)
            elif not attribute.HasField("g"):
                add(attribute.SerializeToString())
    return digest.digest(), vectors
