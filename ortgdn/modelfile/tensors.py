"""Finding a model's tensors, and pointing them at a data file."""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx_ir as ir

Slot = tuple[ir.TensorProtocol, Callable[[ir.TensorProtocol], None]]
_external: "weakref.WeakSet[ir.ExternalTensor]" = weakref.WeakSet()


def external(tensor: ir.TensorProtocol, location: Path, offset: int) -> ir.ExternalTensor:
    shape = ir.Shape(tensor.shape.numpy())
    stored = ir.ExternalTensor(
        location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or ""
    )
    if sys.platform == "win32":
        _external.add(stored)
    return stored


def unmap(file: Path) -> None:
    """A tensor that was read keeps its file open, and Windows then lets nobody replace that."""
    real = file.resolve()
    if tensors := [tensor for tensor in list(_external) if Path(tensor.path) == real]:
        gc.collect()  # of nodes that a pass has removed, with their views of the file
        for tensor in tensors:
            with contextlib.suppress(BufferError):
                tensor.release()


def tensor_slots(model: ir.Model) -> Iterator[Slot]:
    """Each initializer and tensor attribute, with a function that puts another in its place."""

    def set_attribute(node: ir.Node, name: str, tensor: ir.TensorProtocol) -> None:
        node.attributes[name] = ir.AttrTensor(name, tensor)

    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (root, *root.subgraphs()):
            for value in graph.initializers.values():
                if value.const_value is not None:
                    yield value.const_value, functools.partial(setattr, value, "const_value")
            for node in graph:
                for name, attribute in list(node.attributes.items()):
                    if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                        yield attribute.as_tensor(), functools.partial(set_attribute, node, name)
