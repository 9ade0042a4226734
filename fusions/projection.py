"""Making `Projection` nodes of matrix products and the steps around them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.fusions.products.fused import PROJECTION
from ortgdn.fusions.products.matrices import Product, can_share_a_node
from ortgdn.fusions.products.rewrite import Decline, ProductPass, Site
from ortgdn.fusions.products.swiglu import swiglu_of

_MOST_MATRICES = len(schemas.ops()[PROJECTION].outputs)


class ProjectionPass(ProductPass):
    """Replaces each `MatMul`, `FusedMatMul`, `Gemm` and `MatMulNBits` that has constant weights.

    The weights may also be FP8 that `ortgdn.graph.fp8` widens.

    1. The products of a SwiGLU become one node, unless something else reads a step on the way.
    2. The other products of one input share nodes, up to four in each.
    3. An RMS norm that only such nodes read moves into them.
    4. So does a residual add that alone reads a node's result.
    5. A product with a bias, or with weights that the kernels cannot read in place, is declined.

    So is a float product for `device="cuda"`, unless its weights are FP8.
    """

    makes = PROJECTION

    def read(self, node: ir.Node) -> Product:
        product = super().read(node)
        self.require_faster(product.matrix)
        return product

    def find(self, nodes: Sequence[ir.Node], decline: Decline) -> Iterator[Site]:
        products = self.products(nodes, decline)
        for value in (value for node in nodes for value in node.outputs[:1]):
            if parts := swiglu_of(value, products):
                matrices = [products.pop(part.output).matrix for part in parts]
                yield Site(parts[0].input, matrices, [value], {"activation": "swiglu"})
        for group in _groups(products.values()):
            yield Site(group[0].input, [p.matrix for p in group], [p.output for p in group])


def _groups(products: Iterable[Product]) -> Iterator[list[Product]]:
    """The products that can share a node: dense ones, and quantised ones of one kind."""
    by_input: dict[object, list[list[Product]]] = defaultdict(list)
    for product in products:
        groups = by_input[product.input, product.output.graph]
        group = next((each for each in groups if _fits(product, each)), None)
        if group is None:
            groups.append(group := [])
        group.append(product)
    for groups in by_input.values():
        yield from groups


def _fits(product: Product, group: list[Product]) -> bool:
    matrices = [each.matrix for each in (product, *group)]
    kinds = {(m.form.bits, m.form.block_size, m.accuracy_level) for m in matrices if m.form.bits}
    return len(matrices) <= _MOST_MATRICES and len(kinds) <= 1 and can_share_a_node(matrices)
