"""The form in which onnxruntime-genai takes images: three models.

There, the decoder takes embeddings and rotary positions on three axes in place of token ids.
"""

import dataclasses

import numpy as np
import onnx_ir as ir

from ortgdn.errors import OrtgdnError
from ortgdn.export.blocks.norm import norm_by_head
from ortgdn.export.config import ModelConfig
from ortgdn.export.families.family import Family
from ortgdn.export.genai_config import picture_tokens
from ortgdn.export.graph import BATCH, PRODUCER, SEQUENCE
from ortgdn.export.options import ExportOptions
from ortgdn.export.tower import ExportedTower
from ortgdn.folder import (
    EMBEDDING_FILE,
    EMBEDS_NAME,
    TOWER_FILE,
    TOWER_OUTPUT,
)
from ortgdn.fusions.attention.stock import FIRST_GAIN, GROUP_QUERY
from ortgdn.graph.builder import Builder, dims_of, dtype_of, typed
from ortgdn.graph.dtypes import FLOAT, INT64
from ortgdn.graph.editing import insert, redirect, sweep
from ortgdn.graph.matching import input_at, operand
from ortgdn.reference.rotary import mrope_axes
from ortgdn.schemas import CONTRIB_DOMAIN

_LOOKUP = ("Gather", "GatherBlockQuantized", "Transpose", "Cast", "Reshape")
_TABLES = (7, 8)
"""Among `GroupQueryAttention`'s inputs."""


def vision_models(
    decoder: ir.Model, tower: ExportedTower | None, family: Family, options: ExportOptions
) -> dict[str, ir.Model]:
    """Those that go beside the decoder, by file name."""
    models = {TOWER_FILE: tower.model} if tower else {}
    if not options.genai_images:
        return models
    if not tower:
        raise OrtgdnError(
            "--genai-images needs a checkpoint with a vision tower, and no --no-vision"
        )
    return models | {EMBEDDING_FILE: _split(decoder, family)}


def _split(decoder: ir.Model, family: Family) -> ir.Model:
    """Change a decoder that no pass has fused yet, and give the model that now embeds for it."""
    graph, config, before = decoder.graph, family.config, list(decoder.graph)
    if config.streams > 1:
        raise OrtgdnError(
            f"onnxruntime-genai cannot run {family.model_type}: export without --genai-images"
        )
    ids, dtype = graph.inputs[0], dtype_of(graph.outputs[0])
    [padding] = {node for node in ids.consumers() if node.op_type == "ScatterElements"}
    rows = moved = padding.outputs[0]
    while len(rows.consumers()) == 1 and rows.consumers()[0].op_type in _LOOKUP:
        rows = rows.consumers()[0].outputs[0]
    typed(moved, INT64, [BATCH, SEQUENCE])
    typed(rows, dtype, [BATCH, SEQUENCE, config.hidden_size])
    embedding = _embedding(ir.convenience.extract(graph, [moved], [rows]), family)

    embeds = typed(ir.Value(name=EMBEDS_NAME), dtype, [BATCH, SEQUENCE, config.hidden_size])
    positions = typed(ir.Value(name="position_ids"), INT64, [3, BATCH, SEQUENCE])
    build, places = Builder("images"), operand(padding, 1)

    def real_tokens_first(x: ir.Value, axis: int, spread: int) -> ir.Value:
        each = build.op("Expand", build.unsqueeze(places, spread), build.op("Shape", x))
        return typed(build.op("ScatterElements", x, each, x, axis=axis), dtype_of(x), dims_of(x))

    redirect(rows, real_tokens_first(embeds, axis=1, spread=2))
    turns = real_tokens_first(positions, axis=2, spread=0)
    like_ids = build.op("Gather", positions, build.constant(0))
    insert(build, padding)
    for index, node in enumerate(before):
        if node.op_type == GROUP_QUERY:
            _rotate_before(Builder(f"images.{index}"), node, turns, config)
    sweep(decoder, [rows], before)
    ids.replace_all_uses_with(like_ids)  # only its shape is still read
    graph.inputs[:] = [embeds, graph.inputs[1], positions, *graph.inputs[2:]]
    graph.sort()
    return embedding


def _rotate_before(build: Builder, node: ir.Node, turns: ir.Value, config: ModelConfig) -> None:
    """The stock op knows only one axis, so it gets its heads normalised and rotated."""
    size, counts = config.head_size, (config.heads, config.kv_heads, config.kv_heads)
    parts = [x for x in node.inputs[:3] if x]
    if len(parts) == 1:
        parts = list(build.split(parts[0], [count * size for count in counts]))
    rotary, tables = config.rotary, [node.inputs[index] for index in _TABLES]
    axes = mrope_axes(rotary.pairs, *dataclasses.astuple(rotary.sections))
    for index, count in enumerate(counts[:2]):
        if gain := input_at(node, FIRST_GAIN + index):
            epsilon = node.attributes["qk_norm_epsilon"].as_float()
            parts[index] = norm_by_head(build, parts[index], count, size, gain, epsilon)
        parts[index] = build.op(
            "MRotaryEmbedding",
            *(parts[index], turns, *tables),
            domain=CONTRIB_DOMAIN,
            num_heads=count,
            rotary_embedding_dim=2 * rotary.pairs,
            mrope_layout=1,
            mrope_section=np.bincount(axes, minlength=3).tolist(),
        )
    insert(build, node)
    unused = (*_TABLES, FIRST_GAIN, FIRST_GAIN + 1)
    for index, value in (*enumerate(parts), *((index, None) for index in unused)):
        node.replace_input_with(index, value)
    for name in ("do_rotary", "qk_norm_epsilon"):
        node.attributes.pop(name, None)
    node.metadata_props.clear()


def _embedding(lookup: ir.Graph, family: Family) -> ir.Model:
    """The images' rows take the places of the first so many placeholders."""
    [ids], [text], build = lookup.inputs, lookup.outputs, Builder("images")
    ids.name, width, dtype = "input_ids", family.config.hidden_size, dtype_of(text)
    features = typed(ir.Value(name=TOWER_OUTPUT), FLOAT, [ir.SymbolicDim("image_tokens"), width])
    pad = build.op("Equal", ids, build.constant(picture_tokens(family)["image_token_id"]))
    ones = build.reshape(build.op("Cast", pad, to=int(INT64)), [-1])
    numbers = build.op("Mul", build.op("CumSum", ones, build.constant(0)), ones)
    given = build.op("LessOrEqual", numbers, build.dim(features, 0))
    numbers = build.op("Mul", numbers, build.op("Cast", given, to=int(INT64)))
    numbers = build.op("Reshape", numbers, build.op("Shape", ids))
    table = build.op("Concat", build.constant(np.zeros((1, width)), FLOAT), features, axis=0)
    is_image = build.unsqueeze(build.op("Greater", numbers, build.constant(0)), 2)
    mixed = build.op(
        "Where", is_image, build.op("Gather", table, numbers), build.cast(text, dtype, FLOAT)
    )
    embeds = typed(build.cast(mixed, FLOAT, dtype), dtype, [BATCH, SEQUENCE, width])
    embeds.name = EMBEDS_NAME
    lookup.extend(build.nodes)
    lookup.inputs.append(features)
    lookup.outputs[:] = [embeds]
    return ir.Model(lookup, ir_version=10, producer_name=PRODUCER)
