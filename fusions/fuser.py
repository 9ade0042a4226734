"""Fusing every gated delta net layer of a model, and telling what became of each."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeVar, get_args

import onnx
import onnx_ir as ir
from onnx.external_data_helper import uses_external_data
from onnx_ir.passes.common import InlinePass, NameFixPass

from ortgdn.errors import OrtgdnError
from ortgdn.fusions import rewrite
from ortgdn.fusions.builder import OLDEST_OPSET
from ortgdn.fusions.flow import Flow, nested
from ortgdn.fusions.identify import Identifier
from ortgdn.fusions.layer import MIXER, DeclinedError, Formula
from ortgdn.fusions.limits import check_limits
from ortgdn.fusions.mixer import is_mixer
from ortgdn.fusions.region import anchor_of, find_region, is_depthwise_conv
from ortgdn.fusions.rewrite import Options, Plan
from ortgdn.library import STOCK_OPS_RUNTIME, require_runtime
from ortgdn.runtime import Device
from ortgdn.schemas import CONTRIB_DOMAIN, DOMAIN, MOST_CAPTURED, Ops

Status = Literal["fused", "would fuse", "already fused", "declined"]
_Model = TypeVar("_Model", onnx.ModelProto, ir.Model)
_TRANSPOSED_STATE = (
    "the contrib ops transpose its state twice a step, which can make decode slower than the "
    "source's; --ops mixer or --native-state avoids that"
)


@dataclass
class LayerReport:
    index: int
    """Counts the layers found, in graph order."""
    conv: str
    recurrence: str | None = None
    nodes: int | None = None
    """In the source."""
    dtype: str | None = None
    formula: Formula | None = None
    status: Status = "declined"
    reason: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    layers: list[LayerReport]
    nodes_before: int
    nodes_after: int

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


def fuse_in_place(
    model: ir.Model, options: Options, progress: Callable[[int, int], None] | None = None
) -> Report:
    """Fuse `model`. `progress` is called with the numbers of layers examined and found."""
    _check(model, options)
    nodes_before = sum(1 for _ in nested(model.graph))
    flow = _prepare(model)
    nodes = list(nested(model.graph))
    anchors: dict[ir.Node, ir.Node] = {}
    for node in nodes:
        if is_mixer(node) or is_depthwise_conv(node, flow):
            anchors.setdefault(node if is_mixer(node) else anchor_of(node, flow), node)

    # Every layer is identified before any is replaced, while `flow` still describes the graph.
    identifier, reports, plans = Identifier(model, flow), [], {}
    for index, (anchor, conv) in enumerate(anchors.items()):
        reports.append(report := LayerReport(index, conv.op_type))
        try:
            plans[index] = _plan(conv, anchor, flow, identifier, report)
        except DeclinedError as error:
            report.reason = str(error)
        except (LookupError, TypeError, ValueError) as error:  # nodes that break their schemas
            report.reason = f"it is malformed ({error})"
        if progress:
            progress(index + 1, len(anchors))

    applied = []
    for index, plan in plans.items():
        try:
            changed = rewrite.apply(plan, model, options, index)
        except DeclinedError as error:
            reports[index].reason, changed = str(error), False
        else:
            reports[index].status = "fused" if changed else "already fused"
        if changed:
            applied.append(plan)
            if _transposes_state(plan, options):
                reports[index].notes.append(_TRANSPOSED_STATE)
        else:
            rewrite.discard(plan.build.nodes)
    if applied:
        rewrite.sweep(applied, model, nodes)
        model.graph.sort()
        NameFixPass()(model)
    return Report(reports, nodes_before, sum(1 for _ in nested(model.graph)))


def _transposes_state(plan: Plan, options: Options) -> bool:
    carried = plan.layer.past_recurrent is not None and plan.layer.state_layout == "kv"
    return carried and options.ops == "contrib" and not options.native_state


def _check(model: ir.Model, options: Options) -> None:
    require_runtime(STOCK_OPS_RUNTIME, "proving a fusion")
    for name, choices in (("ops", get_args(Ops)), ("device", get_args(Device))):
        if getattr(options, name) not in choices:
            raise OrtgdnError(
                f"{name} must be {' or '.join(choices)}, not {getattr(options, name)!r}"
            )
    if not 0 <= options.capture <= MOST_CAPTURED:
        raise OrtgdnError(f"capture must be from 0 to {MOST_CAPTURED}, not {options.capture}")
    if (opset := model.opset_imports.get("", 0)) < OLDEST_OPSET:
        raise OrtgdnError(f"the model has opset {opset}: export it with {OLDEST_OPSET} or newer")


def _prepare(model: ir.Model) -> Flow:
    """Inline local functions, except those that stand in for a runtime's op, and index it all."""

    def is_plain(function: ir.Function) -> bool:
        return function.domain not in ("", CONTRIB_DOMAIN, DOMAIN)

    try:
        if any(map(is_plain, model.functions.values())):
            InlinePass(criteria=is_plain)(model)
        model.graph.sort()
    except (ValueError, ir.passes.PassError, ir.passes.PreconditionError) as error:
        raise OrtgdnError(f"the model's graph is not valid ({error}): export it again") from error
    return Flow(model.graph)


def _plan(
    conv: ir.Node, anchor: ir.Node, flow: Flow, identifier: Identifier, report: LayerReport
) -> Plan:
    prefix = f"{anchor.outputs[0].name}/fused"
    if is_mixer(conv):
        report.recurrence, report.nodes = MIXER, 1
        plan = rewrite.plan_mixer(conv, prefix)
    else:
        region = find_region(conv, anchor, flow)
        report.recurrence, report.nodes = region.form, sum(1 for _ in nested(region.nodes))
        identified = identifier.identify(region)
        report.notes = list(identified.notes)
        plan = rewrite.plan_region(region, identified, prefix)
    dtype = plan.layer.projection.dtype
    report.dtype = dtype.name.lower() if dtype else None
    report.formula = plan.layer.formula()
    return plan
