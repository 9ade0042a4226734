"""Running the pipeline on a model, and telling what became of each layer."""

from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from ortgdn.fusions.base import Finding, Status
from ortgdn.fusions.gated_delta_mixer.fusion import LayerReport, Progress
from ortgdn.fusions.pipeline import Options, pipeline
from ortgdn.graph.flow import nested

_TRANSPOSED_STATE = (
    "the contrib ops transpose its state twice a step, which can make decode slower than the "
    "source's; --ops mixer or --native-state avoids that"
)


@dataclass(frozen=True)
class Report:
    layers: list[LayerReport]
    """A layer counts as declined if any pass declined it."""
    nodes_before: int
    nodes_after: int
    others: list[Finding] = field(default_factory=list)
    """What the passes found outside the gated delta net layers."""
    written: Path | None = None
    """The model file, if one was written."""
    notes: list[str] = field(default_factory=list)

    def count(self, status: Status) -> int:
        return sum(layer.status == status for layer in self.layers)


def fuse_in_place(model: ir.Model, options: Options, progress: Progress | None = None) -> Report:
    """Fuse `model`. `progress` is called with the numbers of layers examined and found."""
    nodes_before = sum(1 for _ in nested(model.graph))
    layers: dict[str, LayerReport] = {}
    others = []
    for finding in pipeline(progress=progress, **vars(options))(model).findings:
        if isinstance(finding, LayerReport):
            layers[finding.subject] = finding
        elif (layer := layers.get(finding.subject)) is None:
            others.append(finding)
        elif layer.status != "declined" and finding.status != "already fused":
            layer.status, layer.reason = finding.status, finding.reason
    if options.ops == "contrib" and not options.native_state:
        for layer in layers.values():
            if layer.status == "fused" and layer.transposed_state:
                layer.notes.append(_TRANSPOSED_STATE)
    nodes_after = sum(1 for _ in nested(model.graph))
    return Report(list(layers.values()), nodes_before, nodes_after, others)
