"""Making an `Experts` node of a mixture-of-experts block."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.fusions.base import REFUSALS, DeclinedError
from ortgdn.fusions.products.fused import EXPERTS
from ortgdn.fusions.products.matrices import (
    KernelMatrix,
    Layout,
    Product,
    can_share_a_node,
    constant,
    dense_matrix,
    fp8_matrix,
    quantised_matrix,
    rows_shape,
)
from ortgdn.fusions.products.moe_nodes import SWIGLU
from ortgdn.fusions.products.rewrite import Decline, ProductPass, Site
from ortgdn.fusions.products.stock_moe import (
    layout_of,
    normalises,
    require_no_ties,
    require_read_rightly,
)
from ortgdn.fusions.products.swiglu import swiglu_of
from ortgdn.graph import fp8
from ortgdn.graph.matching import (
    attribute_values,
    either_order,
    input_at,
    is_op,
    is_private,
    literal,
    made_by,
    only_reader,
    operand,
)
from ortgdn.runtime import Device

_MOST_EXPERTS, _MOST_ACTIVE = 1024, schemas.ops()[EXPERTS].most("k")
_PLAIN = {
    **SWIGLU,
    "activation_alpha": 1.0,
    "activation_beta": 0.0,
    "swiglu_limit": math.inf,
    "swiglu_limit_after_activation": 0,
    "use_sparse_mixer": 0,
    "quant_type": "int",
}
"""The values with which a node computes what `Experts` does. All but `SWIGLU`'s are defaults."""
_READ = {
    "k",
    "normalize_routing_weights",
    "expert_weight_bits",
    "block_size",
    "weights_prepacked",
    "accuracy_level",
}
# The indices of the weights and bias, or of the weights, scales, bias and zero points.
_DENSE_INPUTS = ((2, 3), (4, 5))
_QUANTISED_INPUTS = ((2, 3, 4, 11), (5, 6, 7, 12))

_Products = Mapping[ir.Value, Product]


class ExpertsPass(ProductPass):
    """Replaces each `MoE` and `QMoE` node, along with its router's product.

    1. A sigmoid-gated shared expert of the same input joins it, if nothing else reads its steps.
    2. So do the RMS norm before the block and the residual add after it.
    3. For `device="cuda"`, codes that were prepacked for that provider are made raw again.
    4. Where the stock kernel departs from its schema, the node keeps what the kernel computes.
    5. Any other activation or routing is declined, as is a bias that is not zero.

    Run it before `ProjectionPass`, which would take the router's product.
    """

    makes = EXPERTS

    def find(self, nodes: Sequence[ir.Node], decline: Decline) -> Iterator[Site]:
        blocks = [node for node in nodes if is_op(node, "MoE", "QMoE")]
        products = self.products(nodes) if blocks else {}
        for node in blocks:
            try:
                site = _site(node, products, self.device)
                if node.op_type == "MoE":  # CUDA has no float QMoE to be faster
                    self.require_faster(site.matrices[1])
                yield site
            except REFUSALS as error:
                decline(node, error)


def _site(node: ir.Node, products: _Products, device: Device) -> Site:
    _require_plain(node)
    x, router = operand(node), _router(node, products)
    count, k = router.form.rows, node.attributes.get_int("k", 1)
    if count > _MOST_EXPERTS or not 1 <= k <= min(count, _MOST_ACTIVE):
        raise DeclinedError(
            f"it chooses {k} of {count} experts; the most are {_MOST_ACTIVE} of {_MOST_EXPERTS}"
        )
    routed = _routed(node, router, layout_of(node, router.dtype, device))
    require_read_rightly(routed, device)
    require_no_ties(router)
    if not can_share_a_node([router, *routed]):
        raise DeclinedError("its router and its experts are quantised in different ways")
    output, shared = _shared(node.outputs[0], x, products) or (node.outputs[0], [])
    if not can_share_a_node([router, *routed, *shared]):
        output, shared = node.outputs[0], []
    attributes = {"k": k, "normalize_routing_weights": int(normalises(node, router.dtype, device))}
    return Site(x, [router, *routed, *shared], [output], attributes)


def _require_plain(node: ir.Node) -> None:
    given = attribute_values(node)
    for name, value in {"activation_type": "relu", "swiglu_fusion": 0, **given}.items():
        if name not in _READ and value != _PLAIN.get(name):
            raise DeclinedError(f"its {name} is {value}")


def _router(node: ir.Node, products: _Products) -> KernelMatrix:
    logits = operand(node, 1)
    # The op takes one row for each token, so a `Reshape` can only have flattened the tokens.
    if (reshape := made_by(logits, "Reshape")) and is_private(logits):
        logits = operand(reshape)
    product = products.get(logits)
    if product is None or product.input is not operand(node) or not is_private(logits):
        raise DeclinedError("its logits are not a plain product of its input that only it reads")
    return product.matrix


def _routed(node: ir.Node, router: KernelMatrix, layout: Layout) -> list[KernelMatrix]:
    """The gate and up rows, and the down rows."""
    quantised = node.op_type == "QMoE"
    indices = _QUANTISED_INPUTS if quantised else _DENSE_INPUTS
    known = {0, 1, *indices[0], *indices[1]}
    if any(value and index not in known for index, value in enumerate(node.inputs)):
        raise DeclinedError("it has a third matrix, or weights for its router")

    count, hidden = router.form.rows, router.form.columns
    bits = node.attributes.get_int("expert_weight_bits", 4)
    shapes = [_shape(operand(node, each[0]), bits, layout, each is indices[0]) for each in indices]
    width = shapes[0][1] // 2
    matrices = []
    for each, shape, rows, columns in zip(
        indices, shapes, (2 * width, hidden), (hidden, width), strict=True
    ):
        matrix = _experts_matrix(node, each, (count, rows), columns, layout)
        if len(shape) != 3 or shape[:2] != (count, rows) or matrix.form.columns != columns:
            raise DeclinedError(f"its weights are {list(shape)}, not one row for each output")
        matrices.append(matrix)
    forms = {dataclasses.replace(m.form, rows=0, columns=0, tiling=None) for m in matrices}
    if len(forms) > 1 or len({m.form.tiling and m.form.tiling.sharing for m in matrices}) > 1:
        raise DeclinedError("its two matrices are stored in different ways")
    return matrices


def _shape(weight: ir.Value, bits: int, layout: Layout, alternates: bool) -> tuple[int, ...]:
    wide = fp8.widened(weight, 1 + alternates)
    return wide.tiling.shape if wide else rows_shape(constant(weight), bits, layout)


def _experts_matrix(
    node: ir.Node, indices: tuple[int, ...], rows: tuple[int, int], columns: int, layout: Layout
) -> KernelMatrix:
    quantised = node.op_type == "QMoE"
    if bias := input_at(node, indices[2 if quantised else 1]):
        tensor = literal(bias)
        if tensor is None or tensor.numpy().any():
            raise DeclinedError("it adds a bias")
    if not quantised:
        weight, interleaved = operand(node, indices[0]), 1 + (indices == _DENSE_INPUTS[0])
        return fp8_matrix(weight, True, interleaved) or dense_matrix(weight, by_rows=True)
    return quantised_matrix(
        operand(node, indices[0]),
        operand(node, indices[1]),
        input_at(node, indices[3]),
        rows=rows,
        columns=columns,
        bits=node.attributes.get_int("expert_weight_bits", 4),
        block_size=node.attributes.get_int("block_size", 0),
        accuracy_level=node.attributes.get_int("accuracy_level", 0),
        layout=layout,
    )


def _shared(
    routed: ir.Value, x: ir.Value, products: _Products
) -> tuple[ir.Value, list[KernelMatrix]] | None:
    """The sum with the shared expert, and that expert's matrices in the order of `Experts`."""
    if (add := only_reader(routed, "Add", "GatedAdd")) is None:
        return None
    for result, weight in _scaled_terms(add, routed):
        sigmoid = made_by(weight, "Sigmoid")
        gate, down = products.get(operand(sigmoid)) if sigmoid else None, products.get(result)
        if gate is None or down is None or (parts := swiglu_of(down.input, products)) is None:
            continue
        private = all(map(is_private, (result, weight, gate.output, down.input)))
        sized = (gate.matrix.form.rows, down.matrix.form.rows) == (1, gate.matrix.form.columns)
        if private and sized and gate.input is x and parts[0].input is x:
            return add.outputs[0], [part.matrix for part in (gate, down, *parts)]
    return None


def _scaled_terms(add: ir.Node, routed: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
    """The ways to read what `add` adds to `routed` as a term and its weight."""
    if add.op_type == "GatedAdd":
        is_plain = operand(add) is routed and not input_at(add, 3)
        return [(operand(add, 1), operand(add, 2))] if is_plain else []
    (other,) = (b for a, b in either_order(add) if a is routed)
    return list(either_order(made_by(other, "Mul"))) if is_private(other) else []
