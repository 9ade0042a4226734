"""Writing each mixer out as `com.microsoft` ops, for runtimes that should see no other domain."""

from collections import Counter
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from ortgdn.fusions.base import Finding
from ortgdn.fusions.layer.contrib import write_contrib
from ortgdn.fusions.layer.mixer_pass import MixerPass
from ortgdn.fusions.layer.replace import Site
from ortgdn.graph.builder import Builder
from ortgdn.graph.editing import discard
from ortgdn.graph.flow import nested
from ortgdn.schemas import DOMAIN

_EXIT_ADAPTERS = Counter(
    {
        ("Cast", frozenset({"to"})): 2,
        ("Constant", frozenset({"value"})): 1,
        ("Reshape", frozenset[str]()): 1,
        ("Where", frozenset[str]()): 1,
    }
)
"""What `Site.replace` may add."""


class ContribOpsPass(MixerPass):
    """Makes `CausalConvWithState`, `GatedDeltaNet` and `GatedRMSNorm`, among standard nodes.

    With `device="cuda"` the conv reads the projection in place, which the stock CPU kernel refuses.
    """

    makes = "contrib ops"

    def would_change(self, site: Site) -> bool:
        """False if the site's nodes hold nothing that the new ones would not."""

        def census(nodes: Iterable[ir.Node]) -> Counter[tuple[str, frozenset[str]]]:
            return Counter((node.op_type, frozenset(node.attributes)) for node in nodes)

        if any(node.domain == DOMAIN for node in site.nodes) or any(
            node.op_type.startswith("MatMul") for node in site.build.nodes
        ):
            return True
        rehearsal = Builder("")
        write_contrib(rehearsal, site.layer, self.device)
        new = census([*site.build.nodes, *rehearsal.nodes])
        discard(rehearsal.nodes)
        return not census(site.nodes) <= new + _EXIT_ADAPTERS

    def change(self, site: Site, model: ir.Model, number: int) -> ir.Value:
        return site.replace(site.layer, model, "contrib", self.device).output

    def rewrite(self, model: ir.Model) -> Iterator[Finding]:
        yield from super().rewrite(model)
        if not any(node.domain == DOMAIN for node in nested(model.graph)):
            model.opset_imports.pop(DOMAIN, None)
