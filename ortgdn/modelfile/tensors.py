"""Finding a model's tensors, and pointing them at a data file."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx_ir as ir

Slot = tuple[ir.TensorProtocol, Callable[[ir.TensorProtocol], None]]


def external(tensor: ir.TensorProtocol, location: Path, offset: int) -> ir.ExternalTensor:
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(
        location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or ""
    )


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
