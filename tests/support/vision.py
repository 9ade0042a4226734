"""Models that see, made with or without transformers, and chats with them."""

import json

import numpy as np
import safetensors.numpy

import ortgdn
from ortgdn.bench.random_tower import tower_config, tower_shapes
from ortgdn.chat.assistant import Assistant, Chat
from ortgdn.vision.patches import Patches
from support.checkpoints import SMALL, edit_json, nest_config, random_checkpoint, write_tokenizer
from support.drafters import add_tensors
from support.engines import finish
from support.media import data_url

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
SPECIAL += ["<|image_pad|>", "<|video_pad|>"]
IMAGE_PAD, VIDEO_PAD = 261, 262
TOKEN_IDS = {"vision_start_token_id": 259, "vision_end_token_id": 260}
TOKEN_IDS |= {"image_token_id": IMAGE_PAD, "video_token_id": VIDEO_PAD}
TOWER = tower_config("0.8b", SMALL["hidden_size"]) | {"depth": 2, "num_position_embeddings": 16}
TOWER |= {"hidden_size": 48, "intermediate_size": 40, "num_heads": 2}
ROTARY = {"rope_theta": 100.0, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
"""Slow enough for a wrong position to show."""
TEMPLATE = """
{%- for message in messages %}{{ '<|im_start|>' ~ message.role ~ '\n' }}
{%- for part in ([{'text': message.content}] if message.content is string else message.content) %}
{{- part.text if 'text' in part else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}
{%- endfor %}{{ '<|im_end|>\n' }}
{%- endfor %}{{ '<|im_start|>assistant\n' }}"""


def add_processor(folder):
    """A tokenizer of bytes with Qwen's placeholders, a template, and the limits on pixels."""
    write_tokenizer(folder, SPECIAL)
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    size = {"shortest_edge": 4096, "longest_edge": 2**24}
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": size}))
    return folder


def seeing_checkpoint(folder, **changes):
    """Random weights, large enough for every pixel and position to move the logits."""
    random_checkpoint(folder, max_position_embeddings=4096, rope_parameters=ROTARY, **changes)
    random, text = np.random.default_rng(0), json.loads((folder / "config.json").read_text())
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = {n: x.astype("f") * (1 if "linear_attn" in n else 6) for n, x in tensors.items()}
    for name, shape in tower_shapes(TOWER).items():
        gain = "norm" in name and name.endswith("weight")
        tensors[name] = random.normal(gain, 0.03 if "patch" in name else 0.1, shape).astype("f")
    nest_config(folder)
    tied = text["tie_word_embeddings"]
    edit_json(folder / "config.json", vision_config=TOWER, **TOKEN_IDS, tie_word_embeddings=tied)
    return add_processor(add_tensors(folder, tensors))


def user(*parts):
    """A message of texts, parts and images."""

    def part(given):
        if isinstance(given, dict):
            return given
        kind = "text" if isinstance(given, str) else "image"
        return {"type": kind, kind: given}

    return {"role": "user", "content": [*map(part, parts)]}


def ask(engine, messages, **options):
    """Queue a chat's request, for greedy tokens with their log probabilities."""
    options = {"max_new_tokens": 8, "temperature": 0, "stop_tokens": (), "logprobs": 0} | options
    [reply] = Assistant(engine).replies(Chat(messages), **options)
    return engine.submit(reply.request)


def answered(engine, messages, **options):
    request = ask(engine, messages, **options)
    finish(engine)
    return request


def assert_same(request, expected, tolerance=2e-4):
    assert (request.error, request.tokens) == (None, expected.tokens)
    scores = ([each.logprob for each in r.logprobs] for r in (request, expected))
    np.testing.assert_allclose(*scores, atol=tolerance)


def engine_on(folder, **options):
    return ortgdn.Engine(folder, **{"threads": 1, "kv_tokens": 8192} | options)


def recorded_cases(test_data):
    """The checkpoint's folder, and transformers' answers with each file as a data URL."""
    folder = test_data / "vision/checkpoints/q35_vision"

    def inlined(value):
        if isinstance(value, str) and value.startswith("images/"):
            return data_url((folder / value).read_bytes())
        if isinstance(value, dict):
            return {key: inlined(item) for key, item in value.items()}
        return [*map(inlined, value)] if isinstance(value, list) else value

    cases = inlined(json.loads((folder / "cases.json").read_text()))
    for key, array in np.load(folder / "ref_vision.npz").items():
        name, _, field = key.partition("/")
        cases[name][field] = array
    return folder, cases


def tower_inputs(pixels, settings):
    values, grid = Patches(settings, "cpu")(pixels)
    return values.numpy(), grid
