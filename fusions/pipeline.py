"""Every pass, in order."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ortgdn.arguments import require_choice
from ortgdn.fusions.attention.fusion import AttentionPass
from ortgdn.fusions.base import FusionPass, FusionResult, Pipeline
from ortgdn.fusions.capture import CapturePass
from ortgdn.fusions.contrib_ops import ContribOpsPass
from ortgdn.fusions.experts import ExpertsPass
from ortgdn.fusions.fold_qk_norm import FoldQKNormPass
from ortgdn.fusions.gated_delta_mixer.fusion import GatedDeltaMixerPass, Progress
from ortgdn.fusions.indexer.fusion import IndexerPass
from ortgdn.fusions.layer.mixer import has_mixer
from ortgdn.fusions.layer.mixer_pass import MixerPass
from ortgdn.fusions.layer.replace import Site
from ortgdn.fusions.native_state import NativeStatePass
from ortgdn.fusions.ngram.fusion import NGramPass
from ortgdn.fusions.projection import ProjectionPass
from ortgdn.fusions.stock_products import StockProductsPass
from ortgdn.fusions.stream_mix.fusion import StreamMixPass
from ortgdn.runtime import Device
from ortgdn.schemas import Ops


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to fuse. The last three change the model's results or interface."""

    ops: Ops = "mixer"
    """`contrib` leaves only ops that stock ONNX Runtime has."""
    device: Device = "cpu"
    products: bool = True
    """With `ops="mixer"`, also make `Projection`, `Experts` and `StreamMix` nodes."""
    fold_qk_norm: bool = False
    """Use `GatedDeltaNet`'s own q/k norm, whose epsilon is 1e-12, in place of the source's."""
    native_state: bool = False
    """Make the recurrent state inputs and outputs float `[B, Hv, Dv, Dk]`."""
    capture: int = 0
    """Add outputs that capture this many tokens' updates, for `StateCommit`."""


class _AroundMixers(Pipeline):
    """Passes that leave a model alone unless it has a mixer, and so needs the library anyway."""

    def call(self, model: ir.Model) -> FusionResult:
        if has_mixer(model):
            return super().call(model)
        return FusionResult(model, False, [])


def pipeline(*, progress: Progress | None = None, **options: Any) -> Pipeline:
    """All passes as one. The keywords are the fields of `Options`.

    `progress` is called with the numbers of layers examined and found.
    """
    chosen = Options(**options)
    require_choice("ops", chosen.ops, Ops)
    require_choice("device", chosen.device, Device)
    device = chosen.device

    on_mixers: list[MixerPass] = []
    if chosen.fold_qk_norm:
        on_mixers.append(FoldQKNormPass(device=device))
    if chosen.native_state:
        on_mixers.append(NativeStatePass(device=device))
    if chosen.capture:
        on_mixers.append(CapturePass(chosen.capture, device=device))
    if chosen.ops == "contrib":
        on_mixers.append(ContribOpsPass(device=device))

    def is_final(site: Site) -> bool:
        """Whether the passes after the first would only bring the layer back to this form."""
        return chosen.ops == "contrib" and not any(step.would_change(site) for step in on_mixers)

    passes: list[FusionPass] = [
        GatedDeltaMixerPass(device=device, leave=is_final, progress=progress),
        *on_mixers,
    ]
    if chosen.ops == "contrib":
        passes.insert(0, StockProductsPass())
    else:
        products = product_passes(device) if chosen.products else []
        passes.append(_AroundMixers([NGramPass(), IndexerPass(), AttentionPass(), *products]))
    return Pipeline(passes)


def product_passes(device: Device) -> list[FusionPass]:
    return [StreamMixPass(), ExpertsPass(device=device), ProjectionPass(device=device)]


def before_packing(device: Device) -> Pipeline:
    """A step has only the library's attention, so it fuses that also where stock's is as good."""
    return Pipeline([IndexerPass(), AttentionPass(for_packing=True), pipeline(device=device)])
