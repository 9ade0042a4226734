"""Taking out what a decoder does about padding, and checking that the rest knows no neighbours."""

from collections.abc import Iterable, Set

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.errors import OrtgdnError
from ortgdn.graph.flow import Flow, Kind, input_at, literal

_TOKENWISE = frozenset(
    """Add Cast DequantizeLinear Div Experts FusedMatMul Gelu Identity MatMul MatMulNBits MoE Mul
    Projection QMoE QuantizeLinear QuickGelu Reshape Sigmoid SkipSimplifiedLayerNormalization Sub
    SwiGLU Swish Tanh""".split()  # noqa: SIM905
)
_DEFAULT_AXES = {
    "Concat": 0,
    "RMSNormalization": -1,
    "SimplifiedLayerNormalization": -1,
    "Softmax": -1,
    "Split": 0,
}
"""Ops that work token by token if their axis is the last."""


def drop_padding(graph: ir.Graph, ids: ir.Value) -> None:
    """Bypass the nodes that move padding to the ends of rows, and that pick tokens for logits."""
    flow = Flow(graph)
    for node in graph:
        data, indices = input_at(node, 0), input_at(node, 1)
        if node.attributes.get_int("axis") != 1 or data is None or indices is None:
            continue
        if node.op_type == "ScatterElements" and data is ids:
            node.outputs[0].replace_all_uses_with(ids)
        elif node.op_type == "GatherElements" and flow.kind(indices) == Kind.DATA:
            node.outputs[0].replace_all_uses_with(data)
        elif node.op_type == "Gather" and _ints(indices) == [-1]:
            for user in node.outputs[0].consumers():
                if user.op_type == "Unsqueeze" and _ints(input_at(user, 1)) == [1]:
                    user.outputs[0].replace_all_uses_with(data)


def require_tokenwise(nodes: Iterable[ir.Node], flow: Flow, own: Set[ir.Node], rank: int) -> None:
    """Refuse unless each of `nodes` but `own` treats every token alone. Activations have `rank`."""
    for node in nodes:
        moving = [value for value in flow.operands(node) if flow.kind(value) != Kind.CONSTANT]
        if moving and node not in own and not _is_tokenwise(node, moving, (-1, rank - 1)):
            raise OrtgdnError(f"its {node.op_type} node {node.name} may mix tokens")


def _is_tokenwise(node: ir.Node, moving: list[ir.Value], last: tuple[int, int]) -> bool:
    if node.op_type in _DEFAULT_AXES:
        return node.attributes.get_int("axis", _DEFAULT_AXES[node.op_type]) in last
    if node.op_type in ("Gather", "GatherBlockQuantized") and moving == [node.inputs[1]]:
        return True  # a table
    if moving != [node.inputs[0]] and "MatMul" in node.op_type:
        return False
    if node.op_type == "Transpose":
        return _turns_columns_of_a_table(node)
    if node.op_type == "Gather":
        return node.attributes.get_int("axis", 0) in last
    if node.op_type == "Slice":
        return len(axes := _ints(input_at(node, 3))) == 1 and axes[0] in last
    op = schemas.op_of(node.domain, node.op_type)
    return (op.name if op else node.op_type) in _TOKENWISE


def _turns_columns_of_a_table(node: ir.Node) -> bool:
    """An embedding that is stored for `MatMul` is looked up by columns, and then transposed."""
    lookup = node.inputs[0] and node.inputs[0].producer()
    by_columns = lookup and lookup.op_type == "Gather" and lookup.attributes.get_int("axis") == 1
    return bool(by_columns) and tuple(node.attributes.get_ints("perm", ())) == (1, 2, 0)


def _ints(value: ir.Value | None) -> list[int]:
    tensor = literal(value)
    return tensor.numpy().ravel().tolist() if tensor and tensor.size <= 8 else []
