"""Seeded, valid cases for the n-gram ops."""

import numpy as np

from support.op_case import BF16, F32, Case
from support.op_inputs import ints, split_rows

EOS = 2
MULTIPLIERS = np.array([23703573157769, 20109073645365, 8052911324071, 31415926535897])


def _batch(rows, slots):
    """`rows` is `(B, S)` or a list of lengths. Gives token axes, the states' rows and inputs."""
    tokens, requests, cu_seqlens = split_rows(rows)
    inputs = {} if cu_seqlens is None else {"cu_seqlens": cu_seqlens}
    inputs |= {} if slots is None else {"state_slots": ints(slots)}
    return tokens, requests + 2 * (slots is not None), inputs


def embedding_case(rows, form=BF16, *, order=3, size=40, slots=None, **attributes):
    """`form` is the table's type, or the values that a code stands for and the scales' type."""
    rng, (tokens, states, inputs) = np.random.default_rng(0), _batch(rows, slots)
    sizes = rng.integers(50, 99, 2 * (order - 1))

    def ids(*shape):
        return np.where(rng.random(shape) < 0.25, EOS, rng.integers(248320, size=shape))

    if isinstance(form, tuple):
        inputs["table"] = rng.integers(256, size=(sizes.sum(), size // form[0]), dtype=np.uint8)
        inputs["codebook"] = rng.standard_normal((256, form[0]), F32)
        if form[1]:
            inputs["scales"] = rng.standard_normal((sizes.sum(), 5)).astype(form[1])
    else:
        inputs["table"] = rng.standard_normal((sizes.sum(), size)).astype(form)
    inputs |= {
        "input_ids": ids(*tokens),
        "multipliers": MULTIPLIERS[:order],
        "vocab_sizes": sizes,
        "head_offsets": sizes.cumsum() - sizes,
        "past_ids": (ids(states, order - 1, 1) - EOS).astype(F32),
    }
    return Case("NGramEmbedding", inputs, {"eos_token_id": EOS, **attributes})


def ngram_mixer_case(dtype, rows, streams=4, hidden=40, taps=4, *, slots=None, **attributes):
    rng, (tokens, states, inputs) = np.random.default_rng(0), _batch(rows, slots)
    attributes, width = {"dilation": 3} | attributes, streams * hidden
    shapes = {
        **dict.fromkeys(("input", "key"), (*tokens, width)),
        "value": (*tokens, hidden),
        **dict.fromkeys(("key_gain", "query_gain", "conv_gain"), (streams, hidden)),
        "conv_weight": (width, 1, taps),
        "past_conv": (states, (taps - 1) * attributes["dilation"], width),
    }
    inputs |= {
        name: rng.standard_normal(shape, F32).astype(dtype) for name, shape in shapes.items()
    }
    return Case("NGramMixer", inputs, attributes)


def history_commit_case(dtype, accepted, shape=(9, 130), *, slots=None):
    rng, (_, states, inputs) = np.random.default_rng(0), _batch((len(accepted), 0), slots)
    for layer in range(2):
        inputs[f"state_{layer}"] = rng.standard_normal((states, *shape)).astype(dtype)
        inputs[f"update_{layer}"] = rng.standard_normal((len(accepted), 8, shape[1])).astype(dtype)
    return Case("HistoryCommit", {"accepted": ints(accepted), **inputs})
