"""Giving each mixer the q/k norm that `GatedDeltaNet` has built in."""

import dataclasses
import math

import onnx_ir as ir

from ortgdn.fusions.layer import STOCK_QK_EPSILON
from ortgdn.fusions.layer.mixer_pass import MixerPass
from ortgdn.fusions.layer.replace import Site


class FoldQKNormPass(MixerPass):
    """Sets the q/k norm's epsilon to 1e-12. Heads with a norm near 1e-3 or below change."""

    makes = "folded q/k norm"

    def would_change(self, site: Site) -> bool:
        return not math.isclose(site.layer.qk_epsilon, STOCK_QK_EPSILON, rel_tol=1e-5)

    def change(self, site: Site, model: ir.Model, number: int) -> ir.Value:
        layer = dataclasses.replace(site.layer, qk_epsilon=STOCK_QK_EPSILON, qk_min_norm=0.0)
        return site.replace(layer, model, "mixer", self.device).output
