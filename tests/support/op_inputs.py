"""Seeded, valid cases for each op.

`rows` is `(B, S)` for a uniform batch, or a list of request lengths for a ragged one. Keywords
that a builder does not name are the node's attributes.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from ortgdn import reference
from support.op_case import F32, Case

LENGTHS = [0, 1, 2, 3, 5, 8, 9, 16, 17, 24, 63, 64, 65, 257]
ROUTES = [1, 7, 70]  # a length for each kind of kernel: decode, verify and prefill
# Where one kernel hands over to the next, or a CPU chunk ends.
BORDERS = [12, 13, 16, 17, 24, 25]
# Prefill, empty, decode and verify requests in one call.
MIXED = [70, 0, 1, 8, 0, 3, 129, 1, 9]
QWEN_CONV = {"activation": "silu", "channels_last": 1, "state_channels_last": 0}


class Heads(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    def __str__(self):
        return "x".join(map(str, self))

    @property
    def channels(self):
        return 2 * self.key_heads * self.key_size + self.value_width

    @property
    def value_width(self):
        return self.value_heads * self.value_size

    def state_shape(self, rows, layout="vk"):
        sizes = self.value_size, self.key_size
        return rows, self.value_heads, *(sizes if layout == "vk" else sizes[::-1])


SMALL = Heads(2, 6, 16, 24)
ODD = Heads(3, 3, 7, 13)
TUNED = Heads(2, 6, 128, 128)
TUNED_RATIOS = [Heads(2, 2, 128, 128), Heads(1, 2, 128, 128), TUNED, Heads(1, 4, 128, 128)]


def ints(values):
    return np.array(values, np.int32)


def on_each_route(build, dtype, **options):
    """Cases for the generic and for the tuned kernels."""
    return [build(dtype, (2, n), heads, **options) for heads in (SMALL, TUNED) for n in ROUTES]


def subsets(*names):
    return [chosen for n in range(len(names) + 1) for chosen in combinations(names, n)]


def offsets(lengths):
    return ints([0, *np.cumsum(lengths)])


class _Draw:
    def __init__(self, dtype, seed=0):
        self.dtype, self.rng = dtype, np.random.default_rng(seed)

    def __call__(self, *shape, scale=1.0, dtype=None):
        return (scale * self.rng.standard_normal(shape, np.float32)).astype(dtype or self.dtype)

    def a_log(self, heads):
        """From heads that remember hundreds of tokens to heads that remember one."""
        return self.rng.permutation(np.linspace(-5, 1, heads, dtype=np.float32))


def split_rows(rows):
    """The token axes, the batch size and `cu_seqlens`."""
    if isinstance(rows, list):
        return (sum(rows),), len(rows), offsets(rows)
    return rows, rows[0], None


def _case(op, attributes, **inputs):
    case = Case(op, {}, attributes).with_inputs(**inputs)
    if "Conv" in op and not attributes.get("state_update_capacity"):
        return case.without_outputs("state_update")  # which stock ONNX Runtime insists on
    return case


def conv_case(dtype, rows, channels=40, width=4, *, input_width=None, **attributes):
    """`channels` may be a tuple of trailing axes."""
    draw, (batch, steps) = _Draw(dtype), rows
    axes = channels if isinstance(channels, tuple) else (channels,)
    count = int(np.prod(axes))
    length = attributes.get("state_length") or (width - 1) * attributes.get("dilation", 1)
    channels_last = attributes.get("channels_last", 0)
    state_order = attributes.get("state_channels_last", -1)
    state_last = channels_last if state_order < 0 else state_order
    state = (batch, length, *axes) if state_last else (batch, count, length)
    window = [attributes["state_window"]] if attributes.get("state_window") else []
    input_axes = (input_width,) if input_width else axes
    return _case(
        "CausalConvWithState",
        attributes,
        input=draw(batch, steps, *input_axes) if channels_last else draw(batch, count, steps),
        weight=draw(count, 1, width, scale=0.5),
        bias=draw(count),
        past_state=draw(*window, *state),
    )


def varlen_case(dtype, lengths, channels=40, width=4, *, counts=None, **attributes):
    draw = _Draw(dtype)
    return _case(
        "VarlenCausalConvWithState",
        attributes,
        input=draw(sum(lengths), channels),
        weight=draw(channels, 1, width, scale=0.5),
        cumulative_sequence_length=offsets(lengths),
        bias=draw(channels),
        initial_state=draw(len(lengths), channels, (width - 1) * attributes.get("dilation", 1)),
        capture_count=_capture_count(counts, len(lengths), attributes),
    )


def norm_case(dtype, shape, size, **attributes):
    draw = _Draw(dtype)
    return _case(
        "GatedRMSNorm", attributes, X=draw(*shape), scale=draw(size), gate=draw(*shape, scale=3)
    )


def delta_case(
    dtype,
    rows,
    heads=SMALL,
    *,
    packed=False,
    per_key=False,
    gate_dtype=F32,
    counts=None,
    **attributes,
):
    """Keys, decays and rates are given ready for use unless an attribute activates them."""
    draw, (tokens, batch, cu_seqlens) = _Draw(dtype), split_rows(rows)
    key_heads, value_heads, key_size, value_size = heads
    q, k = draw(2, *tokens, key_heads, key_size, dtype=F32)
    if not attributes.get("qk_l2_norm"):
        k = k / np.linalg.norm(k, axis=-1, keepdims=True)
    qkv = [q.astype(dtype), k.astype(dtype), draw(*tokens, value_heads, value_size)]
    if packed:
        flat = [x.reshape(*tokens, x.shape[-2] * x.shape[-1]) for x in qkv]
        qkv = [np.concatenate(flat, axis=-1), None, None]

    rule = attributes.get("update_rule", "gated_delta")
    activated = attributes.get("gate_activation", "none") != "none"
    a_log = draw.a_log(value_heads)
    decay = draw(*tokens, value_heads, *([key_size] if per_key else []), dtype=F32)
    if not activated:
        decay = -np.abs(decay) * (np.exp(a_log)[:, None] if per_key else np.exp(a_log))
    beta = draw(*tokens, value_heads, dtype=F32)
    if attributes.get("beta_activation", "none") == "none":
        beta = 1 / (1 + np.exp(-beta))
    return _case(
        "GatedDeltaNet",
        attributes,
        **dict(zip(["query", "key", "value"], qkv, strict=True)),
        cu_seqlens=cu_seqlens,
        decay=decay.astype(gate_dtype) if "gated" in rule else None,
        beta=beta.astype(gate_dtype) if "delta" in rule else None,
        initial_state=draw(*heads.state_shape(batch), scale=0.3, dtype=F32),
        a_log=a_log if activated else None,
        dt_bias=draw(value_heads, dtype=F32) if activated else None,
        capture_count=_capture_count(counts, batch, attributes),
    )


def qwen_case(dtype, rows, heads=SMALL, **options):
    """GatedDeltaNet as a Qwen layer uses it."""
    qwen = {"gate_activation": "softplus", "beta_activation": "sigmoid", "qk_l2_norm": 1}
    return delta_case(dtype, rows, heads, **{"packed": True, "gate_dtype": dtype} | qwen | options)


def mixer_case(
    dtype,
    rows,
    heads=SMALL,
    width=4,
    *,
    state_dtype=F32,
    separate=(),
    padding=None,
    slots=None,
    pool_rows=None,
    seed=0,
    **attributes,
):
    """`separate` may name "z" and "gates". By default the projection's width divides by 8."""
    draw, (tokens, batch, cu_seqlens) = _Draw(dtype, seed), split_rows(rows)
    parts = {"z": heads.value_width, "gates": 2 * heads.value_heads}
    used = heads.channels + sum(size for name, size in parts.items() if name not in separate)
    state_rows = pool_rows or batch
    state_shape = heads.state_shape(state_rows, attributes.get("state_layout", "vk"))
    sizes = ["num_key_heads", "num_value_heads", "key_head_size", "value_head_size"]
    return _case(
        "GatedDeltaMixer",
        dict(zip(sizes, heads, strict=True)) | attributes,
        conv_weight=draw(heads.channels, 1, width, scale=0.5),
        conv_bias=draw(heads.channels, scale=0.3),
        a_log=draw.a_log(heads.value_heads),
        dt_bias=draw(heads.value_heads, dtype=F32),
        norm_weight=draw(heads.value_size),
        past_conv=draw(
            state_rows, heads.channels, attributes.get("conv_state_length") or width - 1
        ),
        past_recurrent=draw(*state_shape, scale=0.3, dtype=state_dtype),
        projection=draw(*tokens, used + (-used % 8 if padding is None else padding)),
        **{name: draw(*tokens, parts[name]) for name in separate},
        cu_seqlens=cu_seqlens,
        state_slots=None if slots is None else ints(slots),
    )


def logged_case(dtype, step, heads=SMALL, width=4, *, slots=None, **options):
    """`step` has each request's logged entries and new tokens. Other entries are NaN."""
    counts, lengths = map(list, zip(*step, strict=True))
    slots = [*range(len(step), 0, -1)] if slots is None else slots
    rows, draw = max(slots) + 1, _Draw(dtype, 1)
    plain = mixer_case(dtype, lengths, heads, width, slots=slots, pool_rows=rows, **options)
    pasts = draw.rng.integers(16, 3000, len(step))
    pasts[0] = 2**16 + 2  # where the start wraps round
    size = reference.logged.LOG_HEADER + 8 * (heads.key_size + heads.value_size)
    log = np.full((rows, heads.value_heads, size), np.nan, F32)
    starts, decays, keys, deltas = reference.split_log(log, heads.state_shape(rows))
    for slot, past, count in zip(slots, pasts, counts, strict=True):
        if slot >= 0:
            own = heads.value_heads, count
            starts[slot] = (past - count) % 2**16
            decays[slot, :, :count] = draw.rng.uniform(0.7, 1, own)
            keys[slot, :, :count] = draw(
                *own, heads.key_size, scale=heads.key_size**-0.5, dtype=F32
            )
            deltas[slot, :, :count] = draw(*own, heads.value_size, dtype=F32)
    case = Case("LoggedDeltaMixer", plain.inputs, plain.attributes)
    return case.with_inputs(
        past_conv=draw(rows, width + 7, heads.channels),
        past_log=log,
        past_lengths=ints(pasts),
        max_length=ints([max(lengths)]),
    )


def commit_case(
    dtype,
    accepted,
    heads=SMALL,
    *,
    layers=2,
    capacity=4,
    conv_length=3,
    state_dtype=F32,
    slots=None,
    pool_rows=None,
    **attributes,
):
    draw, batch = _Draw(dtype), len(accepted)
    state_rows = pool_rows or batch
    state_shape = heads.state_shape(state_rows, attributes.get("state_layout", "vk"))
    factors = capacity * (heads.key_heads * heads.key_size + heads.value_width)
    tensors = {}
    for i in range(layers):
        decays = draw.rng.uniform(0.2, 1, (batch, capacity * heads.value_heads)).astype(F32)
        tensors |= {
            f"conv{i}": draw(state_rows, heads.channels, conv_length),
            f"recurrent{i}": draw(*state_shape, dtype=state_dtype),
            f"rows{i}": draw(batch, capacity, heads.channels),
            f"capsule{i}": np.hstack([decays, draw(batch, factors, dtype=F32)]),
        }
    state_slots = None if slots is None else ints(slots)
    return _case(
        "StateCommit", attributes, accepted=ints(accepted), state_slots=state_slots, **tensors
    )


def _capture_count(counts, batch, attributes):
    capacity = attributes.get("state_update_capacity")
    return ints(counts or [capacity] * batch) if capacity else None
