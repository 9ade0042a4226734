"""Giving each mixer's recurrent state the layout and type that `GatedDeltaNet` has."""

import dataclasses

import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.layer.mixer_pass import MixerPass
from ortgdn.fusions.layer.replace import Site
from ortgdn.graph.builder import dims_of, typed
from ortgdn.graph.dtypes import FLOAT
from ortgdn.graph.matching import is_used


class NativeStatePass(MixerPass):
    """Makes the recurrent state inputs and outputs float `[B, Hv, Dv, Dk]`."""

    makes = "native state"

    def would_change(self, site: Site) -> bool:
        return site.layer.state_layout != "vk" or any(x.dtype != FLOAT for x in _states(site))

    def change(self, site: Site, model: ir.Model, number: int) -> ir.Value:
        layer = dataclasses.replace(site.layer, state_layout="vk")
        states, interface = _states(site), {*model.graph.inputs, *model.graph.outputs}
        for state in states:
            users = (node for node in state.consumers() if node not in site.nodes)
            if state not in interface or not all(map(_reads_only_batch_size, users)):
                raise DeclinedError(f"other nodes rely on the layout of {state.name}")
        for state in states:
            rows = dims_of(state)[0] if state.shape else None
            typed(state, FLOAT, [rows, *layer.geometry.state_shape("vk")])
        return site.replace(layer, model, "mixer", self.device).output


def _states(site: Site) -> list[ir.Value]:
    present = [exit.value for exit in site.exits if exit.role == "present_recurrent"]
    present = [value for value in present if is_used(value)]
    return [site.layer.past_recurrent, *present] if site.layer.past_recurrent else present


def _reads_only_batch_size(node: ir.Node) -> bool:
    return node.op_type == "Shape" and node.attributes.get_int("end") == 1
