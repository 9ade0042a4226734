"""Recognising `silu(gate) * up` of products that nothing else reads."""

from collections.abc import Mapping

import onnx_ir as ir

from ortgdn.fusions.products.matrices import Product
from ortgdn.graph.fp8 import TILE
from ortgdn.graph.matching import either_order, input_at, is_private, literal, made_by, operand


def swiglu_of(value: ir.Value, products: Mapping[ir.Value, Product]) -> list[Product] | None:
    """The gate's and up's products, or the one whose halves they are. `products` go by output."""
    if node := made_by(value, "SwiGLU"):
        gate, up = operand(node), input_at(node, 1)
        if not _is_plain(node) or not is_private(gate):
            return None
        return _halved(gate, products) if up is None else _pair(gate, up, products)
    for activated, up in either_order(made_by(value, "Mul")):
        if is_private(activated) and (source := silu_input(activated)):
            return _pair(source, up, products)
    return None


def _is_plain(node: ir.Node) -> bool:
    get = node.attributes.get_float
    unscaled = get("activation_alpha", 1.0) == 1 and get("activation_beta", 0.0) == 0
    return unscaled and get("limit", 0.0) <= 0


def silu_input(value: ir.Value) -> ir.Value | None:
    if node := made_by(value, "QuickGelu", "Swish"):
        alpha = node.attributes.get_float("alpha", 1.702 if node.op_type == "QuickGelu" else 1.0)
        return operand(node) if alpha == 1 and is_private(operand(node)) else None
    for x, factor in either_order(made_by(value, "Mul")):
        sigmoid = made_by(factor, "Sigmoid")
        if sigmoid and operand(sigmoid) is x and is_private(factor) and is_private(x, readers=2):
            return x
    return None


def _pair(
    gate: ir.Value, up: ir.Value, products: Mapping[ir.Value, Product]
) -> list[Product] | None:
    if not is_private(up):
        return None
    if (split := made_by(gate, "Split")) and list(split.outputs) == [gate, up]:
        sizes = literal(input_at(split, 1))
        is_even = not input_at(split, 1) or (sizes and len(set(sizes.numpy().tolist())) == 1)
        if is_even and split.attributes.get_int("axis", 0) == -1 and is_private(operand(split)):
            return _halved(operand(split), products)
    if gate not in products or up not in products:
        return None
    first, second = products[gate], products[up]
    alike = first.input is second.input and first.matrix.form == second.matrix.form
    return [first, second] if alike else None


def _halved(both: ir.Value, products: Mapping[ir.Value, Product]) -> list[Product] | None:
    product = products.get(both)
    if product is None:
        return None
    form = product.matrix.form
    whole = TILE if form.tiling and form.tiling.sharing == "tile" else 1
    return [product] if form.rows % (2 * whole) == 0 else None
