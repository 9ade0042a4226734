"""Each rewrite as an `onnx_ir` pass, and `pipeline` for all of them in order."""

from ortgdn.fusions.attention.fusion import AttentionPass
from ortgdn.fusions.base import Finding, FusionPass, FusionResult
from ortgdn.fusions.capture import CapturePass
from ortgdn.fusions.contrib_ops import ContribOpsPass
from ortgdn.fusions.experts import ExpertsPass
from ortgdn.fusions.fold_qk_norm import FoldQKNormPass
from ortgdn.fusions.gated_delta_mixer.fusion import GatedDeltaMixerPass, LayerReport
from ortgdn.fusions.indexer.fusion import IndexerPass
from ortgdn.fusions.native_state import NativeStatePass
from ortgdn.fusions.ngram.fusion import NGramPass
from ortgdn.fusions.pipeline import Options, pipeline
from ortgdn.fusions.projection import ProjectionPass
from ortgdn.fusions.stock_products import StockProductsPass
from ortgdn.fusions.stream_mix.fusion import StreamMixPass

__all__ = [
    "AttentionPass",
    "CapturePass",
    "ContribOpsPass",
    "ExpertsPass",
    "Finding",
    "FoldQKNormPass",
    "FusionPass",
    "FusionResult",
    "GatedDeltaMixerPass",
    "IndexerPass",
    "LayerReport",
    "NGramPass",
    "NativeStatePass",
    "Options",
    "ProjectionPass",
    "StockProductsPass",
    "StreamMixPass",
    "pipeline",
]
