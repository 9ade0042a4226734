"""The pass: each layer is found, identified and replaced, or declined with a reason."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortgdn.fusions.base import REFUSALS, Finding, FusionPass
from ortgdn.fusions.gated_delta_mixer.merge import Gatherer
from ortgdn.fusions.gated_delta_mixer.region import (
    CAPTURE_SWITCH,
    Region,
    anchor_of,
    find_region,
    is_depthwise_conv,
    is_ngram_conv,
)
from ortgdn.fusions.gated_delta_mixer.search import Identified, Identifier
from ortgdn.fusions.layer import MIXER, Formula, Layer
from ortgdn.fusions.layer.mixer import LAYER_NUMBER, is_mixer
from ortgdn.fusions.layer.replace import Site
from ortgdn.graph.builder import Builder, dims_of, dtype_of, typed
from ortgdn.graph.editing import discard, sweep
from ortgdn.graph.flow import Flow, nested
from ortgdn.library import STOCK_OPS_RUNTIME, require_runtime
from ortgdn.runtime import Device
from ortgdn.schemas import CONTRIB_DOMAIN, DOMAIN

Progress = Callable[[int, int], None]


@dataclass(kw_only=True)
class LayerReport(Finding):
    index: int
    """Counts the layers found, in graph order."""
    conv: str
    recurrence: str | None = None
    nodes: int | None = None
    """In the source."""
    dtype: str | None = None
    formula: Formula | None = None
    transposed_state: bool = False
    """Whether it takes a recurrent state that is laid out otherwise than `GatedDeltaNet`'s."""
    notes: list[str] = field(default_factory=list)


class GatedDeltaMixerPass(FusionPass):
    """Replaces each gated delta net layer with one node, and merges its input projections.

    A layer for which `leave` is true stays as it is. `progress` is called with the numbers of
    layers examined and found. `device` chooses the form of the node's fallback function.
    """

    def __init__(
        self,
        *,
        device: Device = "cpu",
        leave: Callable[[Site], bool] | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.device, self._leave, self._progress = device, leave, progress

    def prepare(self, model: ir.Model) -> bool:
        """Inline local functions, except those that stand in for a runtime's op."""

        def is_plain(function: ir.Function) -> bool:
            return function.domain not in ("", CONTRIB_DOMAIN, DOMAIN)

        inlined = any(map(is_plain, model.functions.values()))
        inlined = inlined and InlinePass(criteria=is_plain)(model).modified
        return super().prepare(model) or inlined

    def rewrite(self, model: ir.Model) -> list[LayerReport]:
        flow, nodes = Flow(model.graph), list(nested(model.graph))
        anchors: dict[ir.Node, ir.Node] = {}
        for node in nodes:
            if is_mixer(node) or (is_depthwise_conv(node, flow) and not is_ngram_conv(node)):
                anchors.setdefault(node if is_mixer(node) else anchor_of(node, flow), node)

        # Every layer is identified before any is replaced, while `flow` still describes the graph.
        identifier, reports, sites = Identifier(model, flow), [], {}
        for index, (anchor, conv) in enumerate(anchors.items()):
            report = LayerReport(
                rewrite=MIXER, subject=f"layer {index}", index=index, conv=conv.op_type
            )
            reports.append(report)
            try:
                sites[index] = _examine(conv, anchor, flow, identifier, report)
            except REFUSALS as error:
                report.decline(error)
            if self._progress:
                self._progress(index + 1, len(anchors))

        replaced = []
        for index, site in sites.items():
            mixer: ir.Node | None = site.nodes[0]
            if is_mixer(site.nodes[0]) or (self._leave and self._leave(site)):
                reports[index].status = "already fused"
                discard(site.build.nodes)
            else:
                mixer = site.replace(site.layer, model, "mixer", self.device).output.producer()
                replaced += [exit.value for exit in site.exits]
            assert mixer is not None
            mixer.meta[LAYER_NUMBER] = index
        sweep(model, replaced, nodes)
        return reports


def _examine(
    conv: ir.Node, anchor: ir.Node, flow: Flow, identifier: Identifier, report: LayerReport
) -> Site:
    if is_mixer(conv):
        report.recurrence, report.nodes = MIXER, 1
        site = Site.of_mixer(conv)
    else:
        require_runtime(STOCK_OPS_RUNTIME, "checking a fusion")
        region = find_region(conv, anchor, flow)
        report.recurrence, report.nodes = region.form, len(region.all_nodes)
        identified = identifier.identify(region)
        report.notes = list(identified.notes)
        site = _site(region, identified, Builder(f"{anchor.outputs[0].name}/fused"))
    dtype = site.layer.projection.dtype
    report.dtype = dtype.name.lower() if dtype else None
    report.formula = site.layer.formula()
    report.transposed_state = bool(site.layer.past_recurrent) and site.layer.state_layout == "kv"
    return site


def _site(region: Region, identified: Identified, build: Builder) -> Site:
    hypothesis = identified.hypothesis
    channels, gatherer = hypothesis.channels, Gatherer(region, build)
    qkvz = np.concatenate([channels.qkv, channels.z])
    inputs: dict[str, Any] = dict(region.inputs)
    if gatherer.is_free(channels.packed()):
        inputs["projection"] = gatherer.gather(channels.packed(), padded=True)
    else:
        inputs["gates"] = gatherer.gather(np.concatenate([channels.b, channels.a]), padded=False)
        together = gatherer.is_free(qkvz)
        inputs["projection"] = gatherer.gather(qkvz if together else channels.qkv, padded=True)
        inputs["z"] = None if together else gatherer.gather(channels.z, padded=False)
    for name, array in hypothesis.weights.items():
        dtype = ir.DataType.FLOAT if name in ("a_log", "dt_bias") else region.dtype
        inputs[name] = build.weight(ir.Tensor(array.astype(dtype.numpy()), dtype))
    if (past := region.inputs.get("past_conv")) and past.dtype != region.dtype:
        narrowed = build.cast(past, dtype_of(past), region.dtype)
        inputs["past_conv"] = typed(narrowed, region.dtype, dims_of(past))
    switch = inputs.pop(CAPTURE_SWITCH, None)
    exits = [
        replace(exit, switch=switch) if exit.role == "recurrent_update" else exit
        for exit in identified.exits
    ]
    return Site(Layer(**vars(hypothesis.formula), **inputs), build, exits, region.nodes)
