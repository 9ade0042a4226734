"""The dense and mixture-of-experts feed-forward blocks."""

import numpy as np
import onnx_ir as ir

from ortgdn.export.config import Experts
from ortgdn.export.graph import Graph
from ortgdn.export.matrix import Matrix, stack
from ortgdn.export.quantize import BLOCK_SIZE


def feed_forward(graph: Graph, index: int, x: ir.Value) -> ir.Value:
    config, experts, name = graph.config, graph.config.experts, f"layers.{index}.mlp"
    if experts is None or index not in experts.layers:
        return _dense(graph, name, x, config.text.integer("intermediate_size"))
    gate = graph.stored_linear(x, f"{name}.shared_expert_gate", 1, config.hidden_size, exact=True)
    shared = _dense(graph, f"{name}.shared_expert", x, experts.shared_size)
    shared = graph.op("Mul", shared, graph.op("Sigmoid", gate))
    return graph.op("Add", _routed(graph, name, x, experts), shared)


def _gate_and_up(graph: Graph, name: str, size: int) -> list[Matrix]:
    shape = size, graph.config.hidden_size
    return [
        graph.checkpoint.matrix(f"{name}.{part}_proj.weight", *shape) for part in ("gate", "up")
    ]


def _dense(graph: Graph, name: str, x: ir.Value, size: int) -> ir.Value:
    gate, up = _gate_and_up(graph, name, size)
    if graph.options.device == "cuda":
        x = graph.contrib("SwiGLU", graph.linear(x, f"{name}.gate_up_proj", stack([gate, up])))
    else:  # the CPU has no SwiGLU kernel; its fastest SiLU is QuickGelu
        silu = graph.contrib("QuickGelu", graph.linear(x, f"{name}.gate_proj", gate), alpha=1.0)
        x = graph.op("Mul", silu, graph.linear(x, f"{name}.up_proj", up))
    return graph.stored_linear(x, f"{name}.down_proj", graph.config.hidden_size, size)


def _expert_weights(graph: Graph, name: str, experts: Experts) -> tuple[Matrix, Matrix]:
    """All experts' alternating gate and up rows, and their down rows.

    Checkpoints have either one tensor for all experts or one for each.
    """
    checkpoint, hidden = graph.checkpoint, graph.config.hidden_size
    count, size = experts.count, experts.size
    if f"{name}.gate_up_proj" in checkpoint:
        up = checkpoint.matrix(f"{name}.gate_up_proj", count, 2 * size, hidden)
        down = checkpoint.matrix(f"{name}.down_proj", count, hidden, size)
    else:
        names = [f"{name}.{expert}" for expert in range(count)]
        up = stack([part for expert in names for part in _gate_and_up(graph, expert, size)])
        down = stack([checkpoint.matrix(f"{e}.down_proj.weight", hidden, size) for e in names])
    rows = np.arange(up.rows, dtype=np.int32).reshape(count, 2, size)
    return up.take(rows.swapaxes(1, 2)), down


def _routed(graph: Graph, name: str, x: ir.Value, experts: Experts) -> ir.Value:
    shape = experts.count, graph.config.hidden_size
    scores = graph.stored_linear(x, f"{name}.gate", *shape, exact=True)
    inputs: list[ir.Value | None] = [x, graph.reshape(scores, [-1, experts.count])]
    matrices = _expert_weights(graph, f"{name}.experts", experts)
    for part, matrix in zip(("gate_up_proj", "down_proj"), matrices, strict=True):
        weight_name = f"{name}.experts.{part}"
        if graph.bits:
            inputs += graph.quantised(weight_name, matrix, experts.count)
        else:
            dims = experts.count, matrix.rows // experts.count, matrix.columns
            inputs.append(graph.parameter(weight_name, matrix, dims))
        inputs.append(None)  # the bias
    routing = {
        "k": experts.active,
        "normalize_routing_weights": int(experts.normalise),
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
    }
    if not graph.bits:
        return graph.contrib("MoE", *inputs, **routing)
    return graph.contrib(
        "QMoE",
        *inputs,
        **routing,
        expert_weight_bits=graph.bits,
        block_size=BLOCK_SIZE,
        weights_prepacked=0,
        accuracy_level=graph.accuracy_level,
    )
