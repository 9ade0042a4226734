"""Making each mixer give out its state updates, which `StateCommit` replays."""

import dataclasses

import onnx_ir as ir

from ortgdn.errors import OrtgdnError
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.layer.mixer_pass import MixerPass
from ortgdn.fusions.layer.replace import Site
from ortgdn.runtime import Device
from ortgdn.schemas import MOST_CAPTURED


class CapturePass(MixerPass):
    """Adds `state_update.<i>.conv_value` and `.recurrent_capsule`, for `tokens` tokens each."""

    makes = "capture"

    def __init__(self, tokens: int, *, device: Device = "cpu") -> None:
        if not 0 <= tokens <= MOST_CAPTURED:
            raise OrtgdnError(f"capture must be from 0 to {MOST_CAPTURED}, not {tokens}")
        super().__init__(device=device)
        self.tokens = tokens

    def would_change(self, site: Site) -> bool:
        return self.tokens not in (0, site.layer.state_update_capacity)

    def change(self, site: Site, model: ir.Model, number: int) -> ir.Value:
        if captured := site.layer.state_update_capacity:
            raise DeclinedError(f"it already captures {captured} tokens")
        if site.nodes[0].graph is not model.graph:
            raise DeclinedError("a layer inside a subgraph cannot gain outputs")
        layer = dataclasses.replace(site.layer, state_update_capacity=self.tokens)
        outputs = site.replace(layer, model, "mixer", self.device)
        assert outputs.conv_update is not None
        assert outputs.recurrent_update is not None
        outputs.conv_update.name = f"state_update.{number}.conv_value"
        outputs.recurrent_update.name = f"state_update.{number}.recurrent_capsule"
        model.graph.outputs.extend([outputs.conv_update, outputs.recurrent_update])
        return outputs.output
