"""Each rewrite as an `onnx_ir` pass, and `pipeline` for all of them in order."""

from ortgdn.fusions.base import Finding, FusionPass, FusionResult
from ortgdn.fusions.capture import CapturePass
from ortgdn.fusions.contrib_ops import ContribOpsPass
from ortgdn.fusions.fold_qk_norm import FoldQKNormPass
from ortgdn.fusions.gated_delta_mixer import GatedDeltaMixerPass, LayerReport
from ortgdn.fusions.native_state import NativeStatePass
from ortgdn.fusions.pipeline import Options, pipeline

__all__ = [
    "CapturePass",
    "ContribOpsPass",
    "Finding",
    "FoldQKNormPass",
    "FusionPass",
    "FusionResult",
    "GatedDeltaMixerPass",
    "LayerReport",
    "NativeStatePass",
    "Options",
    "pipeline",
]
