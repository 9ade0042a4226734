"""The output shapes of each op, as far as its input shapes and attributes tell them."""

from collections.abc import Callable, Mapping
from typing import Any

from ortgdn.schemas import MOST_ALTERNATIVES

Dim = int | str | None
"""A size, a symbol, or nothing known."""
Shape = list[Dim]
Inputs = Mapping[str, Shape]
"""The shapes that are known, by input name."""
Attributes = Mapping[str, Any]
"""Those that are given or have a default."""
Outputs = Mapping[str, Shape]


def _formula(function: Callable[..., int], *dims: Dim) -> Dim:
    return function(*dims) if all(isinstance(dim, int) for dim in dims) else None


def _requests(inputs: Inputs, tokens: Shape) -> Dim:
    return tokens[0] if len(tokens) == 2 else _formula(lambda n: n - 1, inputs["cu_seqlens"][0])


def _capsule(capacity: int, decays: Dim, *heads: Dim) -> Dim:
    if not capacity:
        return 0
    return _formula(lambda d, hk, hv, dk, dv: capacity * (d + hk * dk + hv * dv), decays, *heads)


def _conv(inputs: Inputs, attributes: Attributes) -> Outputs:
    x, (channels, _, width) = inputs["input"], inputs["weight"]
    length = attributes["state_length"] or _formula(
        lambda k: (k - 1) * attributes["dilation"], width
    )
    last, state_last = attributes["channels_last"], attributes["state_channels_last"]
    channel_axes = x[2:] if len(x) > 3 else [channels]
    state = [x[0], channels, length]
    if state_last == 1 or (last and state_last < 0):
        state = [x[0], length, *channel_axes]
    window = attributes["state_window"]
    return {
        "output": x[:2] + channel_axes if last else x,
        "present_state": [window, *state] if window else state,
        "state_update": [x[0], attributes["state_update_capacity"], channels],
    }


def _varlen_conv(inputs: Inputs, attributes: Attributes) -> Outputs:
    state = inputs["initial_state"]
    return {
        "output": inputs["input"],
        "final_state": state,
        "state_update": [state[0], attributes["state_update_capacity"], state[1]],
    }


def _norm(inputs: Inputs, attributes: Attributes) -> Outputs:
    return {"Y": inputs["X"]}


def _delta(inputs: Inputs, attributes: Attributes) -> Outputs:
    state = inputs.get("initial_state")
    if "value" in inputs:
        (*tokens, hk, dk), (hv, dv) = inputs["query"], inputs["value"][-2:]
    else:
        (*tokens, width), (_, hv, dv, dk) = inputs["query"], inputs["initial_state"]
        hk = _formula(lambda width, hv, dv, dk: (width - hv * dv) // (2 * dk), width, hv, dv, dk)
    if state is None:
        state = [_requests(inputs, tokens), hv, dv, dk]
    decays = hv
    if "gated" in attributes["update_rule"]:
        if "decay" not in inputs:
            decays = None
        elif len(inputs["decay"]) == len(tokens) + 2:
            decays = _formula(lambda hv, dk: hv * dk, hv, dk)
    capacity = attributes["state_update_capacity"]
    return {
        "output": [*tokens, hv, dv],
        "final_state": state,
        "state_update": [state[0], _capsule(capacity, decays, hk, hv, dk, dv)],
    }


def _mixer(inputs: Inputs, attributes: Attributes) -> Outputs:
    hk, hv = attributes["num_key_heads"], attributes["num_value_heads"]
    dk, dv = attributes["key_head_size"], attributes["value_head_size"]
    tokens, (channels, _, width) = inputs["projection"][:-1], inputs["conv_weight"]
    batch = _requests(inputs, tokens)
    rows = None if "state_slots" in inputs else batch
    length = attributes["conv_state_length"] or _formula(lambda k: k - 1, width)
    head = [dv, dk] if attributes["state_layout"] == "vk" else [dk, dv]
    capacity = attributes["state_update_capacity"]
    return {
        "output": [*tokens, hv * dv],
        "present_conv": inputs.get("past_conv", [rows, channels, length]),
        "present_recurrent": inputs.get("past_recurrent", [rows, hv, *head]),
        "conv_update": [batch, capacity, channels],
        "recurrent_update": [batch, _capsule(capacity, hv, hk, hv, dk, dv)],
    }


def _logged_mixer(inputs: Inputs, attributes: Attributes) -> Outputs:
    width = attributes["num_value_heads"] * attributes["value_head_size"]
    pools = {f"present_{name}": inputs[f"past_{name}"] for name in ("conv", "recurrent", "log")}
    return {"output": [inputs["projection"][0], width], **pools}


def _projection(inputs: Inputs, attributes: Attributes) -> Outputs:
    tokens = inputs["input"][:-1]
    rows = {i: inputs[name][0] for i in range(4) if (name := f"weight_{i}") in inputs}
    if attributes["activation"] == "swiglu" and 1 not in rows:
        rows[0] = _formula(lambda n: n // 2, rows[0])
    return {f"output_{i}": [*tokens, n] for i, n in rows.items()}


def _experts(inputs: Inputs, attributes: Attributes) -> Outputs:
    return {"output": inputs["input"]}


def _stream_mix(inputs: Inputs, attributes: Attributes) -> Outputs:
    (*tokens, width), count = inputs["streams"], attributes["num_branches"]
    return {
        "output": [*tokens, _formula(lambda width: width // count, width)],
        "streams_out": inputs["streams"],
        "post_gate": [*tokens, count],
    }


def _cache(inputs: Inputs) -> Shape:
    """A padded one may grow."""
    blocks, heads, rows, size = inputs["past_key"]
    return [blocks, heads, rows if "cu_seqlens" in inputs else None, size]


def _attention(inputs: Inputs, attributes: Attributes, tokens_of: str = "key") -> Outputs:
    cache = _cache(inputs)
    width = _formula(lambda size: attributes["num_heads"] * size, cache[-1])
    return {
        "output": [*inputs[tokens_of][:-1], width if "query" in inputs else None],
        "present_key": cache,
        "present_value": cache,
    }


def _sparse_attention(inputs: Inputs, attributes: Attributes) -> Outputs:
    return _attention(inputs, attributes, "query")


def _padded_attention(inputs: Inputs, attributes: Attributes) -> Outputs:
    return {**_sparse_attention(inputs, attributes), "output": inputs["query"]}


def _selection(x: Shape, attributes: Attributes) -> Shape:
    return [*x[:-1], attributes["token_budget"] + attributes["compress_ratio"] - 1]


def _masked_indexer(inputs: Inputs, attributes: Attributes) -> Outputs:
    batch, _, size = inputs["past_key"]
    selection = _selection(inputs["query"], attributes)
    return {"selected_indices": selection, "present_key": [batch, None, size]}


def _indexer(inputs: Inputs, attributes: Attributes) -> Outputs:
    selection = _selection(inputs["projection"], attributes)
    return {"selection": selection, "present_key": _cache(inputs)}


def _history(inputs: Inputs, attributes: Attributes, tokens: Shape, state: Shape) -> Shape:
    """The update of a state that is a request's last rows."""
    return [_requests(inputs, tokens), attributes["state_update_capacity"], state[2]]


def _ngram_embedding(inputs: Inputs, attributes: Attributes) -> Outputs:
    tokens, state = inputs["input_ids"], inputs["past_ids"]
    sizes = inputs["vocab_sizes"][0], inputs["table"][1], inputs.get("codebook", [256, 1])[1]
    return {
        "output": [*tokens, _formula(lambda heads, codes, each: heads * codes * each, *sizes)],
        "present_ids": state,
        "ids_update": _history(inputs, attributes, tokens, state),
    }


def _ngram_mixer(inputs: Inputs, attributes: Attributes) -> Outputs:
    x, state = inputs["input"], inputs["past_conv"]
    update = _history(inputs, attributes, x[:-1], state)
    return {"output": x, "present_conv": state, "conv_update": update}


def _sample(inputs: Inputs, attributes: Attributes) -> Outputs:
    described = inputs.get("settings", [0])[0]
    return {
        "tokens": [inputs["logits"][-2]],
        "accepted": inputs.get("first_rows", [0]),
        "logprobs": [described, 1 + MOST_ALTERNATIVES],
        "alternatives": [described, MOST_ALTERNATIVES],
    }


RULES: Mapping[str, Callable[[Inputs, Attributes], Outputs]] = {
    "BlockIndexer": _indexer,
    "CausalConvWithState": _conv,
    "DynamicSparseAttention": _sparse_attention,
    "Experts": _experts,
    "GatedAttention": _attention,
    "GatedDeltaMixer": _mixer,
    "GatedDeltaNet": _delta,
    "GatedRMSNorm": _norm,
    "GroupQueryAttention": _padded_attention,
    "LoggedDeltaMixer": _logged_mixer,
    "NGramEmbedding": _ngram_embedding,
    "NGramMixer": _ngram_mixer,
    "Projection": _projection,
    "Sample": _sample,
    "SparseAttentionIndexer": _masked_indexer,
    "StreamMix": _stream_mix,
    "VarlenCausalConvWithState": _varlen_conv,
}
"""Each raises `LookupError` or `ValueError` when what it needs is unknown or malformed."""
