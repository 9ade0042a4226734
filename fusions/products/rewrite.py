"""The frame of the passes that make `Projection` and `Experts` nodes."""

import abc
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import onnx_ir as ir

from ortgdn.fusions.base import REFUSALS, DeclinedError, Finding, FusionPass, Status, invalid_graph
from ortgdn.fusions.products.fallback import Call, attach_fallbacks, fallback
from ortgdn.fusions.products.fused import INPUT, SIGNATURE, Signature, signature_of
from ortgdn.fusions.products.layouts import RowMajorWeights, require_transposable
from ortgdn.fusions.products.matrices import (
    KernelMatrix,
    Product,
    accuracy_of,
    is_product,
    read_product,
)
from ortgdn.fusions.products.norms import absorb_norm
from ortgdn.fusions.products.residuals import absorb_residual
from ortgdn.fusions.products.shapes import Shapes
from ortgdn.graph.builder import Builder
from ortgdn.graph.dtypes import FLOAT
from ortgdn.graph.editing import insert, sort, sweep, take_over
from ortgdn.graph.flow import nested
from ortgdn.graph.matching import op_name, operand
from ortgdn.runtime import Device
from ortgdn.schemas import DOMAIN

Decline = Callable[[ir.Node, Exception], None]


@dataclass(frozen=True)
class Site:
    """A node to make, and the values that its outputs replace."""

    input: ir.Value
    matrices: Sequence[KernelMatrix]
    outputs: Sequence[ir.Value]
    attributes: Mapping[str, Any] = field(default_factory=dict)


class ProductPass(FusionPass):
    makes: ClassVar[str]

    def __init__(self, *, device: Device = "cpu") -> None:
        self.device = device

    def require_faster(self, matrix: KernelMatrix) -> None:
        if self.device == "cuda" and matrix.dtype == FLOAT and not matrix.form.tiling:
            raise DeclinedError("on CUDA, float products are faster on the stock kernels")

    @abc.abstractmethod
    def find(self, nodes: Sequence[ir.Node], decline: Decline) -> Iterator[Site]:
        """The sites among the sorted `nodes`. No two may hold the same product."""

    def read(self, node: ir.Node) -> Product:
        product = read_product(node)
        require_transposable([product.matrix])
        return product

    def products(
        self, nodes: Sequence[ir.Node], decline: Decline | None = None
    ) -> dict[ir.Value, Product]:
        """The products that the kernels take, by their outputs."""
        found = {}
        for node in filter(is_product, nodes):
            try:
                found[node.outputs[0]] = self.read(node)
            except REFUSALS as error:
                if decline:
                    decline(node, error)
        return found

    def rewrite(self, model: ir.Model) -> list[Finding]:
        try:
            return self._rewrite(model)
        except (LookupError, TypeError) as error:  # a neighbour of a product breaks its schema
            raise invalid_graph(error) from error

    def _rewrite(self, model: ir.Model) -> list[Finding]:
        nodes = list(nested(model.graph))
        refusals: list[Finding] = []

        def decline(node: ir.Node, error: Exception) -> None:
            refusals.append(self._finding(node).decline(error))

        old = [node for node in nodes if op_name(node) == self.makes]
        findings = [self._finding(node, status="already fused") for node in old]
        if sites := list(self.find(nodes, decline)):
            new = self._replace(model, sites, nodes)
            _absorb_neighbours(model)
            _attach_fallbacks(model)
            findings += map(self._finding, new)
        return findings + refusals

    def _finding(self, node: ir.Node, status: Status = "fused") -> Finding:
        return Finding(rewrite=self.makes, subject=node.outputs[0].name or "", status=status)

    def _replace(self, model: ir.Model, sites: list[Site], nodes: list[ir.Node]) -> list[ir.Node]:
        weights = RowMajorWeights(model)
        new = [self._write(site, weights) for site in sites]
        # Only now, because a site's input may be another's output.
        for site, node in zip(sites, new, strict=True):
            for old, output in zip(site.outputs, node.outputs, strict=True):
                output.dtype = site.matrices[0].dtype
                take_over(old, output)
        replaced = [value for site in sites for value in site.outputs]
        sweep(model, replaced + weights.replaced, nodes)
        return new

    def _write(self, site: Site, weights: RowMajorWeights) -> ir.Node:
        inputs = [site.input, None, None, *weights.inputs(site.matrices)]
        attributes = {**site.attributes, **accuracy_of(site.matrices)}
        if tiling := next(filter(None, (matrix.form.tiling for matrix in site.matrices)), None):
            attributes["fp8_scales"] = tiling.sharing
        build, place = Builder(site.outputs[0].name or ""), site.outputs[0].producer()
        node = build.node(
            self.makes, *inputs, outputs=len(site.outputs), domain=DOMAIN, **attributes
        )
        node.meta[SIGNATURE] = Signature(
            site.matrices[0].dtype, tuple(m.form for m in site.matrices)
        )
        assert place is not None
        insert(build, place)
        return node


def _absorb_neighbours(model: ir.Model) -> None:
    """For the nodes of either pass: one's norm may hold the other's residual add."""
    sort(model.graph)
    nodes = list(nested(model.graph))
    inputs = dict.fromkeys(operand(node, INPUT) for node in nodes if signature_of(node))
    sweep(model, [value for value in inputs if absorb_norm(value)], nodes)

    nodes = list(nested(model.graph))
    shapes = Shapes(nodes)
    ours = list(filter(signature_of, nodes))
    sums = [absorb_residual(node, shapes) for node in ours]
    # The runtime infers no shapes through the library's ops, and some ops after them need a rank.
    for output in (output for node in ours for output in node.outputs):
        shapes.declare(output)
    sweep(model, filter(None, sums), nodes)


def _attach_fallbacks(model: ir.Model) -> None:
    alike: dict[Call, list[ir.Node]] = defaultdict(list)
    for node in filter(signature_of, nested(model.graph)):
        alike[Call.of(node)].append(node)
    attach_fallbacks(model, alike, fallback)
