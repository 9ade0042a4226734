"""DFlash, which drafts a block of tokens in one run, and DFlash2, which adds convolutions and a
selector. One graph caches keys and values of the target's hidden states, and another drafts."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from ortgdn.export.blocks.feed_forward import swiglu
from ortgdn.export.blocks.norm import Norm, add_and_norm, normalised
from ortgdn.export.blocks.vocabulary import Vocabulary
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.drafters.dflash_config import DFlashConfig
from ortgdn.export.drafters.packed import PackedGraph
from ortgdn.export.matrix import LazyMatrix
from ortgdn.folder import BLOCK_TOKENS, MOST_DRAFT_TOKENS
from ortgdn.fusions.attention.layer import Heads, Rotation
from ortgdn.graph.builder import typed
from ortgdn.graph.dtypes import FLOAT, INT32

_TABLES = ("dflash.rotary.cos", "dflash.rotary.sin")


class DFlash:
    def __init__(self, config: DFlashConfig, checkpoint: Checkpoint, hidden_size: int) -> None:
        self._config, self._checkpoint, self._size = config, checkpoint, hidden_size
        self._keys = config.kv_heads * config.head_size
        self._guesses = min(config.block - 1, MOST_DRAFT_TOKENS)

    def build_context(self, graph: PackedGraph) -> None:
        config, layers = self._config, range(len(self._config.layers))
        taps = self._means(graph, graph.op("Concat", *map(graph.hidden, config.taps), axis=-1))
        x = graph.linear(
            taps,
            "dflash.fc",
            "output",
            self._matrix("fc", self._size, len(config.taps) * self._size),
        )
        x = normalised(graph, x, self._norm("hidden_norm"))
        parts = [
            self._matrix(f"layers.{i}.self_attn.{p}_proj", self._keys) for i in layers for p in "kv"
        ]
        packed = graph.linear(x, "dflash.context", "input", *parts)
        rotation = graph.rotation(_TABLES, config.rotary)
        for index in layers:
            key, value = (Heads(packed, (2 * index + i) * self._keys) for i in range(2))
            graph.attend(
                [None, key, value, None],
                self._head_norms(index),
                rotation,
                graph.given("past_lengths"),
                (config.heads, config.kv_heads),
            )

    def _means(self, graph: PackedGraph, taps: ir.Value) -> ir.Value:
        """Of a target with several streams, a tap is their plain mean."""
        if (count := graph.config.streams) == 1:
            return taps
        rows = graph.reshape(taps, [1, -1, count * self._size])
        shares = graph.op("Mul", rows, graph.constant(1 / count, graph.dtype))
        means = reduce(partial(graph.op, "Add"), graph.split(shares, [self._size] * count))
        return graph.reshape(means, [1, -1, len(self._config.taps) * self._size])

    def build_block(self, graph: PackedGraph, vocabulary: Vocabulary) -> None:
        """A block is the newest token and then masks. Row `j` guesses its own token."""
        config, settings = self._config, self._config.settings
        graph.model.metadata_props[BLOCK_TOKENS] = str(config.block)
        anchors = graph.op(
            "Gather", graph.given("candidates"), graph.unsqueeze(graph.advanced("rows"), 1)
        )
        first = graph.constant(np.arange(config.block) == 0, ir.DataType.BOOL)
        residual = vocabulary.embed(
            graph.op("Where", first, anchors, graph.constant(config.mask_token, INT32))
        )
        residual = self._scaled(graph, residual, settings.number("input_embedding_scale", 1))
        rotation, past = graph.rotation(_TABLES, config.rotary), graph.advanced("past_lengths")
        x = normalised(graph, residual, self._norm("layers.0.input_layernorm"))
        for index in range(len(config.layers)):
            name, last = f"layers.{index}", index == len(config.layers) - 1
            before, after = self._convolutions(graph, f"{name}.attention_conv", x)
            x = after(self._attention(graph, index, before(x), rotation, past))
            x, residual = add_and_norm(
                graph, residual, x, self._norm(f"{name}.post_attention_layernorm")
            )
            before, after = self._convolutions(graph, f"{name}.mlp_conv", x)
            x = after(self._feed_forward(graph, f"{name}.mlp", before(x)))
            x, residual = add_and_norm(
                graph,
                residual,
                x,
                self._norm("norm" if last else f"layers.{index + 1}.input_layernorm"),
            )

        # The selector takes the anchor's row along, since that is cheaper than to join it later.
        x = graph.reshape(
            graph.slice(x, 0 if config.second else 1, self._guesses + 1, axis=1),
            [1, -1, self._size],
        )
        logits = self._scaled(graph, vocabulary.logits(x), settings.number("output_multiplier", 1))
        if "final_logit_softcapping" in settings:
            cap = settings.number("final_logit_softcapping")
            logits = self._scaled(
                graph, graph.op("Tanh", self._scaled(graph, logits, 1 / cap)), cap
            )
        if config.second:
            self._select(graph, x, logits, anchors)
        else:
            positions = graph.op(
                "Add", graph.unsqueeze(past, 1), graph.constant(range(1, self._guesses + 1), INT32)
            )
            graph.guess(logits, graph.reshape(positions, [-1]))

    def _attention(
        self, graph: PackedGraph, index: int, x: ir.Value, rotation: Rotation, past: ir.Value
    ) -> ir.Value:
        config, name = self._config, f"layers.{index}.self_attn"
        queries, keys = config.heads * config.head_size, self._keys
        parts = (
            self._matrix(f"{name}.{p}_proj", rows)
            for p, rows in (("q", queries), ("k", keys), ("v", keys))
        )
        packed = graph.reshape(
            graph.linear(x, f"dflash.{name}.qkv_proj", "input", *parts), [-1, queries + 2 * keys]
        )
        attended = graph.attend(
            [*(Heads(packed, column) for column in (0, queries, queries + keys)), None],
            self._head_norms(index),
            rotation,
            past,
            (config.heads, config.kv_heads),
            causal=int(config.layers[index].causal),
            window=config.layers[index].window,
        )
        attended = graph.reshape(attended, [-1, config.block, queries])
        return graph.linear(
            attended,
            f"dflash.{name}.o_proj",
            "output",
            self._matrix(f"{name}.o_proj", self._size, queries),
        )

    def _feed_forward(self, graph: PackedGraph, name: str, x: ir.Value) -> ir.Value:
        width = self._config.settings.integer("intermediate_size")
        gate, up = (self._matrix(f"{name}.{part}_proj", width) for part in ("gate", "up"))
        return swiglu(
            graph,
            f"dflash.{name}",
            x,
            gate,
            up,
            self._matrix(f"{name}.down_proj", self._size, width),
        )

    def _convolutions(
        self, graph: PackedGraph, name: str, x: ir.Value
    ) -> list[Callable[[ir.Value], ir.Value]]:
        """The causal filters before and after a sublayer, whose taps depend on its input `x`."""
        config = self._config
        if not config.second:
            return [lambda value: value] * 2
        taps, group = (
            config.settings.integer("conv_kernel_size", most=config.block),
            config.settings.integer("conv_group_size"),
        )
        groups, rows = self._size // group, np.arange(config.block)
        change = graph.linear(
            x,
            f"dflash.{name}",
            "exact",
            self._matrix(f"{name}.kernel_projection", 2 * taps * groups),
        )
        base = self._checkpoint.array(f"{name}.base_kernel", 2, taps, self._size)
        weights = graph.op(
            "Add",
            graph.reshape(change, [0, 0, 2 * taps, groups, 1]),
            graph.small(f"dflash.{name}.base", base.reshape(2 * taps, groups, group)),
        )
        inside = rows[:, None] >= np.arange(2 * taps) % taps
        weights = graph.op("Mul", weights, graph.constant(inside[..., None, None], graph.dtype))
        each = graph.split(graph.reshape(weights, [0, 0, -1]), [self._size] * 2 * taps)

        def filter_from(first: int) -> Callable[[ir.Value], ir.Value]:
            def convolve(value: ir.Value) -> ir.Value:
                total = graph.op("Mul", each[first], value)
                for tap in range(1, taps):
                    earlier = graph.op(
                        "Gather", value, graph.constant(np.maximum(rows - tap, 0)), axis=1
                    )
                    total = graph.op("Add", total, graph.op("Mul", each[first + tap], earlier))
                return total

            return convolve

        return [filter_from(0), filter_from(taps)]

    def _select(self, graph: PackedGraph, x: ir.Value, logits: ir.Value, anchors: ir.Value) -> None:
        """From left to right, the best of each row's leading tokens given the one before.

        The best successor of every candidate is found at once, so that only lookups are in series.
        """
        settings, rows, name = self._config.settings, self._guesses + 1, "candidate_selector"
        count, rank = settings.integer("selector_top_k"), settings.integer("selector_rank")
        zeros = graph.reshape(graph.op("Mul", anchors, graph.constant([0] * rows, INT32)), [-1])
        greedy = graph.op("Gather", graph.constant([[0, 1, 0, 0, 0, 1]], FLOAT), zeros)
        options = graph.op("Gather", graph.constant([[0, 0, 0, count, 0, 0, -1, -1]], INT32), zeros)
        _, _, logprobs, leaders = graph.sample(logits, greedy, options, zeros, outputs=4)
        logprobs = graph.reshape(graph.slice(logprobs, 1, count + 1), [-1, rows, 1, count])
        leaders = graph.reshape(graph.slice(leaders, 0, count), [-1, rows, count])
        # A row that is not finite has no leaders, and its guesses do not matter.
        vocab_size = graph.config.vocab_size
        for op_type, end in (("Max", 0), ("Min", vocab_size - 1)):  # CUDA has no int32 Clip
            leaders = graph.op(op_type, leaders, graph.constant(end, INT32))
        first = graph.constant(np.arange(rows)[:, None] == 0, ir.DataType.BOOL)
        previous = graph.slice(
            graph.op("Where", first, graph.unsqueeze(anchors, 2), leaders), 0, -1, axis=1
        )
        leaders = graph.slice(leaders, 1, rows, axis=1)

        def codes(part: str, tokens: ir.Value, axis: int) -> ir.Value:
            book = self._checkpoint.matrix(f"{name}.{part}_codebook", vocab_size, rank)
            table = graph.dense(f"dflash.{part}_codebook", book, (vocab_size, rank))
            return graph.cast(
                graph.op("Gather", table, graph.unsqueeze(tokens, axis)), graph.stored_type, FLOAT
            )

        hidden = graph.linear(
            x, "dflash.selector", "exact", self._matrix(f"{name}.hidden_projection", rank)
        )
        hidden = graph.slice(
            graph.reshape(graph.cast(hidden, graph.dtype, FLOAT), [-1, rows, 1, 1, rank]),
            1,
            rows,
            axis=1,
        )
        pairs = graph.op(
            "Mul",
            graph.op("Mul", codes("predecessor", previous, 3), hidden),
            codes("successor", leaders, 2),
        )
        scores = graph.op("ReduceSum", pairs, graph.constant([-1]), keepdims=0)
        scores = graph.op("Add", scores, graph.slice(logprobs, 1, rows, axis=1))
        [best] = graph.sample(graph.reshape(scores, [-1, count]))
        successors = graph.split(
            graph.reshape(best, [-1, self._guesses * count]), [count] * self._guesses
        )
        path = [graph.slice(successors[0], 0, 1)]
        for table in successors[1:]:
            path.append(graph.op("GatherElements", table, path[-1], axis=1))
        tokens = graph.op(
            "GatherElements", leaders, graph.unsqueeze(graph.op("Concat", *path, axis=1), 2), axis=2
        )
        graph.output("guesses", typed(graph.reshape(tokens, [-1]), INT32, [None]))

    def _scaled(self, graph: PackedGraph, x: ir.Value, factor: float) -> ir.Value:
        return x if factor == 1 else graph.op("Mul", x, graph.constant(factor, graph.dtype))

    def _matrix(self, name: str, rows: int, columns: int = 0) -> LazyMatrix:
        return self._checkpoint.matrix(f"{name}.weight", rows, columns or self._size)

    def _norm(self, name: str, size: int = 0) -> Norm:
        gain = self._checkpoint.array(f"{name}.weight", size or self._size)
        return Norm(f"dflash.{name}", gain, self._config.settings.number("rms_norm_eps", 1e-6))

    def _head_norms(self, index: int) -> list[Norm]:
        return [
            self._norm(f"layers.{index}.self_attn.{part}_norm", self._config.head_size)
            for part in "qk"
        ]
