"""Running the pipeline on a model, and telling what became of each layer."""

import warnings
from dataclasses import dataclass, field
from typing import TypeVar

import onnx
import onnx_ir as ir
from onnx.external_data_helper import uses_external_data

from ortgdn.errors import OrtgdnError
from ortgdn.fusions.base import Finding, Status
from ortgdn.fusions.gated_delta_mixer.fusion import LayerReport, Progress
from ortgdn.fusions.pipeline import Options, pipeline
from ortgdn.graph.limits import check_limits
from ortgdn.runtime import Device
from ortgdn.schemas import Ops

_Model = TypeVar("_Model", onnx.ModelProto, ir.Model)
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

    def count(self, status: Status) -> int:
        return sum(layer.status == status for layer in self.layers)


def fuse(
    model: _Model,
    *,
    ops: Ops = "mixer",
    device: Device = "cpu",
    fold_qk_norm: bool = False,
    native_state: bool = False,
    capture: int = 0,
) -> _Model:
    """A copy of `model` with its gated delta net layers fused. See `Options` for the arguments.

    Warns of each layer that is declined, and if there is none to fuse.
    """
    options = Options(
        ops=ops,
        device=device,
        fold_qk_norm=fold_qk_norm,
        native_state=native_state,
        capture=capture,
    )
    if isinstance(model, ir.Model):
        copy = model.clone()
    else:
        check_limits(model)
        if any(map(uses_external_data, model.graph.initializer)):
            raise OrtgdnError(
                "the model's external data is not loaded: pass `ortgdn.modelfile.load(path)`"
            )
        copy = ir.serde.deserialize_model(model)
    report = fuse_in_place(copy, options)
    if not report.layers:
        warnings.warn("the model has no gated delta net layer", stacklevel=2)
    for layer in report.layers:
        if layer.reason:
            warnings.warn(f"layer {layer.index} is not fused: {layer.reason}", stacklevel=2)
    return copy if isinstance(model, ir.Model) else ir.serde.serialize_model(copy)


def fuse_in_place(model: ir.Model, options: Options, progress: Progress | None = None) -> Report:
    """Fuse `model`. `progress` is called with the numbers of layers examined and found."""
    nodes_before = sum(1 for _ in model.graph.all_nodes())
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
    nodes_after = sum(1 for _ in model.graph.all_nodes())
    return Report(list(layers.values()), nodes_before, nodes_after, others)
