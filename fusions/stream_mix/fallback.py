"""The stock ops that compute a `StreamMix` node where the library is not loaded."""

import onnx_ir as ir

from ortgdn.fusions.products.fallback import Body, Call, Stored
from ortgdn.fusions.stream_mix.reading import NORM, POST_MIX, PRE_MIX
from ortgdn.schemas import CONTRIB_DOMAIN

_FIRST_MATRIX = 4


def fallback(call: Call, opset: int) -> ir.Function:
    body, attributes, dtype = Body(call, opset), dict(call.attributes), call.signature.dtype
    streams, gain, block_output, block_gate = body.inputs[:_FIRST_MATRIX]
    assert streams is not None
    down, up, *inject = Stored.each(call, body.inputs[_FIRST_MATRIX:])

    def branchwise(op_type: str, *inputs: ir.Value | None, names: str = "") -> ir.Value:
        chosen = {name: attributes[name] for name in ("num_branches", *names.split())}
        return body.op(op_type, *inputs, domain=CONTRIB_DOMAIN, **chosen)

    if block_output:
        streams = branchwise(POST_MIX, streams, block_output, block_gate)
    normed = branchwise(NORM, streams, gain, names="epsilon")
    alpha = attributes["silu_alpha"]
    low = body.op("ScaledSiLU", body.product(normed, down), domain=CONTRIB_DOMAIN, alpha=alpha)
    mix = body.op("Sigmoid", body.product(low, up))
    outputs = [branchwise(PRE_MIX, normed, mix, names="reduction_scale"), streams]
    for matrix in inject:
        divisor, factor = (body.constant(attributes[f"gate_{n}"], dtype) for n in ("div", "mul"))
        share = body.op("Sigmoid", body.op("Div", body.product(normed, matrix), divisor))
        outputs.append(body.op("Mul", share, factor))
    return body.finish(outputs)
