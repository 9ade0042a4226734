"""Making each mixer give out its state updates, which `StateCommit` replays."""

import dataclasses
import re

import onnx_ir as ir

from ortgdn.errors import OrtgdnError
from ortgdn.folder import PAST_NAMES, UPDATE_NAMES
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.layer.mixer_pass import MixerPass
from ortgdn.fusions.layer.replace import Site
from ortgdn.runtime import Device
from ortgdn.schemas import MOST_CAPTURED

_NUMBERED_STATE = re.compile(re.escape(PAST_NAMES["recurrent"]).replace("%d", r"(\d+)"))


class CapturePass(MixerPass):
    """Adds `state_update.<i>.conv_value` and `.recurrent_capsule`, for `tokens` tokens each.

    `i` is the number in `past.<i>.recurrent`. Under other names, it counts the delta net layers.
    """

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
        past = site.layer.past_recurrent
        if match := _NUMBERED_STATE.fullmatch((past and past.name) or ""):
            number = int(match[1])
        if UPDATE_NAMES["conv"] % number in {value.name for value in model.graph.outputs}:
            raise DeclinedError(f"the model already has outputs named state_update.{number}")
        layer = dataclasses.replace(site.layer, state_update_capacity=self.tokens)
        outputs = site.replace(layer, model, "mixer", self.device)
        assert outputs.conv_update is not None
        assert outputs.recurrent_update is not None
        outputs.conv_update.name = UPDATE_NAMES["conv"] % number
        outputs.recurrent_update.name = UPDATE_NAMES["recurrent"] % number
        model.graph.outputs.extend([outputs.conv_update, outputs.recurrent_update])
        return outputs.output
