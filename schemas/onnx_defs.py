"""The ops as `onnx.defs.OpSchema`s, for ONNX's checker and shape inference."""

import atexit
import functools

import onnx

# Importing this after `register` would fail: it refuses an op name that two domains share, as
# com.microsoft and the default domain do CausalConvWithState.
import onnx.reference
from onnx import TensorProto, helper
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceContext

from ortgdn import schemas
from ortgdn.schemas import onnx_shapes

_VERSION = 1


def register() -> None:
    """Make the ops known to the `onnx` package of this process. Calling it again is harmless."""
    for op in schemas.ops().values():
        for name in (name for name in op.names if not onnx.defs.has(name, op.domain)):
            onnx.defs.register_schema(op_schema(op, name))
            # The registry outlives the interpreter, and must not hold a Python function by then.
            atexit.register(onnx.defs.deregister_schema, name, _VERSION, op.domain)


def op_schema(op: schemas.Op, name: str | None = None) -> OpSchema:
    """The op's schema, with type and shape inference."""
    schema = OpSchema(
        name or op.name,
        op.domain,
        _VERSION,
        op.doc,
        inputs=[_parameter(port) for port in op.inputs],
        outputs=[_parameter(port) for port in op.outputs],
        type_constraints=[(name, _tensor_types(op, name), "") for name in op.types],
        attributes=[_attribute(attribute) for attribute in op.attributes],
    )
    infer = functools.partial(_infer_commit if op.commits else _infer, op)
    schema.set_type_and_shape_inference_function(infer)
    return schema


def _parameter(port: schemas.Port) -> OpSchema.FormalParameter:
    options = OpSchema.FormalParameterOption
    option = options.Optional if port.optional else options.Single
    return OpSchema.FormalParameter(
        port.name,
        port.type,
        port.doc,
        param_option=options.Variadic if port.variadic else option,
        is_homogeneous=not port.mixed,
    )


def _tensor_types(op: schemas.Op, name: str) -> list[str]:
    if name not in op.types:
        return [f"tensor({name})"]
    return sorted({found for entry in op.types[name] for found in _tensor_types(op, entry)})


def _attribute(attribute: schemas.Attribute) -> OpSchema.Attribute:
    if attribute.default is None:
        kind = getattr(OpSchema.AttrType, attribute.type.upper())
        return OpSchema.Attribute(attribute.name, kind, attribute.doc)
    default = helper.make_attribute(attribute.name, attribute.default)
    return OpSchema.Attribute(attribute.name, default, attribute.doc)


def _infer(op: schemas.Op, context: InferenceContext) -> None:
    elements, shapes, unknown = {}, {}, set()
    for i, port in enumerate(op.inputs):
        if given := _input_type(context, i):
            elements[port.type] = given.tensor_type.elem_type
            if given.tensor_type.HasField("shape"):
                shapes[port.name] = [_dim(dim) for dim in given.tensor_type.shape.dim]
        elif i < context.get_num_inputs() and context.has_input(i):
            unknown.add(port.type)
    attributes = {a.name: x for a in op.attributes if (x := _value(context, a)) is not None}
    try:
        outputs = onnx_shapes.RULES[op.name](shapes, attributes)
    except (LookupError, ValueError, ZeroDivisionError):
        outputs = {}
    for i, port in enumerate(op.outputs[: context.get_num_outputs()]):
        choices = op.types[port.type]
        if port.type in elements:
            element = elements[port.type]
        elif port.type in unknown and len(choices) > 1:
            continue
        else:
            element = TensorProto.DataType.Value(choices[0].upper())
        context.set_output_type(i, helper.make_tensor_type_proto(element, outputs.get(port.name)))


def _infer_commit(op: schemas.Op, context: InferenceContext) -> None:
    for i in range(context.get_num_outputs()):
        if given := _input_type(context, op.committed_input(i)):
            context.set_output_type(i, given)


def _input_type(context: InferenceContext, index: int) -> onnx.TypeProto | None:
    """None if the input is absent, or comes from an op that `onnx` does not know."""
    given = context.get_input_type(index) if index < context.get_num_inputs() else None
    return given if given is not None and given.tensor_type.elem_type else None


def _dim(dim: onnx.TensorShapeProto.Dimension) -> onnx_shapes.Dim:
    return dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None


def _value(context: InferenceContext, attribute: schemas.Attribute) -> object:
    given = context.get_attribute(attribute.name)
    value = helper.get_attribute_value(given) if given else attribute.default
    return value.decode() if isinstance(value, bytes) else value
