"""The step graph: packed token ids in, chosen tokens out, and every state updated in place."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from ortgdn import passes, schemas
from ortgdn.engine.packing.padding import drop_padding, require_tokenwise
from ortgdn.engine.spec import BLOCK_SIZE, ModelSpec, PoolKind, PoolSpec
from ortgdn.errors import OrtgdnError
from ortgdn.folder import VERIFY_LOGITS
from ortgdn.graph.builder import Builder, dims_of, dtype_of
from ortgdn.graph.flow import Flow, Kind, literal, static_dims
from ortgdn.runtime import Device
from ortgdn.schemas import DOMAIN

FLOAT, INT32 = ir.DataType.FLOAT, ir.DataType.INT32
_ATTENTION, _MIXER = "GatedAttention", "GatedDeltaMixer"
_MIXER_WEIGHTS = ("conv_weight", "conv_bias", "a_log", "dt_bias", "norm_weight")


@dataclass
class PackingResult(ir.passes.PassResult):
    spec: ModelSpec


class PackingPass(ir.passes.InPlacePass):
    """Makes a decoder, ours or onnxruntime-genai's, a step graph on the same weights.

    It takes `ids` `[T]`; `rows` `[R]`, the tokens that need logits; the pools of the result's
    `spec`; and the other inputs of the mixer, `GatedAttention` and `Sample`, under their own names.
    It gives `Sample`'s outputs. If `verify_tokens` is positive, a request may be `frozen` for up to
    so many tokens, and those that are accepted are committed in the same step. The values that
    `taps` names become outputs too, for every token.
    """

    def __init__(
        self,
        *,
        device: Device,
        verify_tokens: int = 0,
        block_size: int = BLOCK_SIZE,
        taps: Sequence[str] = (),
    ) -> None:
        self.device = device
        self.verify_tokens, self.block_size = verify_tokens, block_size
        self.taps = taps

    def call(self, model: ir.Model) -> PackingResult:
        graph = model.graph
        ids = next((value for value in graph.inputs if value.name == "input_ids"), None)
        outputs = {value.name: value for value in graph.outputs}
        logits = outputs.get(VERIFY_LOGITS, outputs.get("logits"))
        vocab_size = (static_dims(logits) or [None])[-1] if logits else None
        if not (ids and ids.shape and logits and isinstance(vocab_size, int)):
            raise OrtgdnError("it does not take input_ids and give logits")
        place = graph.outputs.index(logits)
        graph.sort()
        drop_padding(graph, ids)
        refusals = passes.AttentionPass(for_packing=True)(model).refusals
        for refusal in refusals or passes.pipeline(device=self.device)(model).refusals:
            if refusal.rewrite in (_ATTENTION, _MIXER):
                raise OrtgdnError(f"{refusal.subject} cannot be fused: {refusal.reason}")

        step = _Step(graph, ids, self)
        logits = graph.outputs[place]
        for node in list(graph):
            if (node.domain, node.op_type) == (DOMAIN, _ATTENTION):
                step.attention(node)
            elif schemas.op_of(node.domain, node.op_type) is schemas.ops()[_MIXER]:
                step.mixer(node)
        step.sample(logits)
        step.commit()
        step.tap(self.taps, dtype_of(logits))
        step.finish(model, logits)
        spec = ModelSpec(tuple(step.pools), vocab_size, step.table_length, self.block_size)
        return PackingResult(model, True, spec)


class _Step(Builder):
    def __init__(self, graph: ir.Graph, ids: ir.Value, options: PackingPass) -> None:
        super().__init__("step")
        self.graph, self.options = graph, options
        self.pools: list[PoolSpec] = []
        self.table_length: int | None = None
        self._token_axis = len(ids.shape or ()) - 1
        self._inputs: dict[str, ir.Value] = {}
        self._outputs: list[ir.Value] = []
        self._mixed: list[ir.Value] = []
        """What is needed of every token: the results of the nodes that mix them, and the taps."""
        self._uncommitted: list[ir.Value] = []
        ids.replace_all_uses_with(self._as_row(self._input("ids")))

    def attention(self, node: ir.Node) -> None:
        ports = [port.name for port in schemas.ops()[_ATTENTION].inputs]
        old = dict(zip(ports, node.inputs, strict=False))
        pasts = old["past_key"], old["past_value"]
        if not all(x and x.is_graph_input() for x in pasts) or any(
            x.uses() for x in node.outputs[1:]
        ):
            raise OrtgdnError(f"it changes the cache of {node.name} between steps")
        if (ids := old.get("position_ids")) and ids.name != "position_ids":
            raise OrtgdnError(f"it rotates by {ids.name}, and not by position_ids")
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        shape = attributes["kv_num_heads"], self.options.block_size, attributes["head_size"]
        keys, values = (self._pool("blocks", dtype_of(node.outputs[1]), shape) for _ in range(2))
        if cos := literal(old["cos"]):
            self.table_length = min(cos.shape.numpy()[0], self.table_length or 2**31)
        inputs = {name: old[name] for name in ports[:8]} | dict.fromkeys(ports[-3:])
        inputs |= {"past_key": keys, "past_value": values}
        output, *presents = self._call(_ATTENTION, attributes, 0, **inputs)
        output.dtype = node.outputs[0].dtype
        for pool, present in zip((keys, values), presents, strict=True):
            self._update(pool, present)
        node.outputs[0].replace_all_uses_with(output)
        self._mixed.append(output)

    def mixer(self, node: ir.Node) -> None:
        ports = (port.name for port in schemas.ops()[_MIXER].inputs)
        old = dict(zip(ports, node.inputs, strict=False))
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        capacity = self.options.verify_tokens
        attributes |= {
            "state_layout": "vk",
            "conv_state_length": 0,
            "state_update_capacity": capacity,
        }
        channels, _, width = dims_of(old["conv_weight"] or ir.Value())
        assert isinstance(channels, int) and isinstance(width, int)  # noqa: PT018
        heads = (
            attributes[name] for name in ("num_value_heads", "value_head_size", "key_head_size")
        )
        dtype = dtype_of(node.outputs[0])
        conv = self._pool("slots", dtype, (channels, width - 1))
        recurrent = self._pool("slots", FLOAT, tuple(heads))
        inputs = {name: old[name] for name in _MIXER_WEIGHTS}
        inputs |= {"past_conv": conv, "past_recurrent": recurrent, "lengths": None}
        for name in ("projection", "gates", "z"):
            inputs[name] = (given := old.get(name)) and self._as_tokens(given)
        if not capacity:
            inputs |= {"capture_count": None, "frozen": None}
        outputs = self._call(_MIXER, attributes, outputs=5 if capacity else 3, **inputs)
        for value, kind in zip(outputs, (dtype, dtype, FLOAT, dtype, FLOAT), strict=False):
            value.dtype = kind
        self._update(conv, outputs[1])
        self._update(recurrent, outputs[2])
        self._uncommitted += outputs[1:] if capacity else []
        self._mixed.append(self._as_row(outputs[0]))
        node.outputs[0].replace_all_uses_with(self._mixed[-1])

    def sample(self, logits: ir.Value) -> None:
        drafting = {} if self.options.verify_tokens else {"drafts": None, "first_rows": None}
        outputs = self._call("Sample", {}, 0, logits=logits, **drafting)
        for port, value in zip(schemas.ops()["Sample"].outputs, outputs, strict=True):
            value.name, value.dtype = port.name, _port_type(port)
            self._outputs.append(value)

    def commit(self) -> None:
        if not (layers := self._uncommitted):
            return
        accepted = next(value for value in self._outputs if value.name == "accepted")
        states = [value for index, value in enumerate(layers) if index % 4 < 2]
        slots = self._input("state_slots")
        node = self.node(
            "StateCommit", accepted, slots, *layers, outputs=len(states), domain=DOMAIN
        )
        for state, committed in zip(states, node.outputs, strict=True):
            self._update(state, committed)

    def tap(self, names: Sequence[str], dtype: ir.DataType) -> None:
        values = ir.convenience.create_value_mapping(self.graph)
        for name in names:
            if name not in values:
                raise OrtgdnError(f"it has lost the value {name}, which its drafter reads")
            values[name].dtype = dtype
            self._outputs.append(values[name])
            self._mixed.append(values[name])

    def finish(self, model: ir.Model, logits: ir.Value) -> None:
        """Put the new nodes in, and take out all that they leave unused."""
        graph, padded_inputs = self.graph, list(self.graph.inputs)
        for value in (*padded_inputs, *graph.outputs):
            value.name = f"{value.name}/padded"
        rows = self._input("rows")
        graph.inputs.extend(self._inputs.values())
        graph.outputs[:] = self._outputs
        graph.extend(self.nodes)
        for weight in self.weights:
            graph.register_initializer(weight)
        graph.sort()
        RemoveUnusedNodesPass()(model)
        flow = Flow(graph)
        require_tokenwise(graph, flow, set(self.nodes), self._token_axis + 2)
        for value in padded_inputs:
            if value.uses():
                raise OrtgdnError(f"it needs the input {str(value.name).removesuffix('/padded')}")
            graph.inputs.remove(value)
        self._keep_rows(flow, logits, rows)

        for node in graph:
            node.overload = ""
            for value in node.outputs:
                value.shape = None
        for identifier in [key for key in model.functions if key[0] == DOMAIN]:
            del model.functions[identifier]
        model.opset_imports.setdefault(DOMAIN, 1)
        graph.sort()
        NameFixPass()(model)

    def _keep_rows(self, flow: Flow, logits: ir.Value, rows: ir.Value) -> None:
        """After the last node that mixes tokens, those without logits can go."""
        needed = set(flow.ancestry(self._mixed, lambda _: False)[0])
        tail, entries = flow.ancestry([logits], lambda value: value.producer() in needed)
        for entry in entries:
            if flow.kind(entry) == Kind.DATA:
                kept = self.op("Gather", entry, rows, axis=self._token_axis)
                self.graph.append(self.nodes[-1])
                for node, index in entry.uses():
                    if node in tail:
                        node.replace_input_with(index, kept)

    def _call(
        self, op_type: str, attributes: dict[str, Any], outputs: int = 0, **given: ir.Value | None
    ) -> list[ir.Value]:
        """A node of the library. What is not `given` becomes an input of the graph."""
        op = schemas.ops()[op_type]
        inputs = (
            given[port.name] if port.name in given else self._input(port.name, _port_type(port))
            for port in op.inputs
        )
        count = outputs or len(op.outputs)
        return list(self.node(op_type, *inputs, outputs=count, domain=DOMAIN, **attributes).outputs)

    def _input(self, name: str, dtype: ir.DataType = INT32) -> ir.Value:
        return self._inputs.setdefault(name, ir.Value(name=name, type=ir.TensorType(dtype)))

    def _pool(self, kind: PoolKind, dtype: ir.DataType, row_shape: tuple[int, ...]) -> ir.Value:
        name = f"{kind}.{len(self.pools)}"
        self.pools.append(PoolSpec(kind, [name], dtype, row_shape))
        return self._input(name, dtype)

    def _update(self, state: ir.Value, successor: ir.Value) -> None:
        """Make `successor` an output that shares the buffer of `state`."""
        successor.name, successor.dtype = f"{state.name}'", dtype_of(state)
        next(pool for pool in self.pools if state.name in pool.names).names.append(successor.name)
        self._outputs.append(successor)

    @functools.cached_property
    def _first_axis(self) -> ir.Value:
        return self.constant([0])

    def _as_row(self, x: ir.Value) -> ir.Value:
        return self.op("Unsqueeze", x, self._first_axis) if self._token_axis else x

    def _as_tokens(self, x: ir.Value) -> ir.Value:
        return self.op("Squeeze", x, self._first_axis) if self._token_axis else x


def _port_type(port: schemas.Port) -> ir.DataType:
    return INT32 if port.type == "TI" else FLOAT
