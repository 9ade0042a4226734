"""Tokens and stop tokens are transformers', from the checkpoint and from its export."""

import json

import pytest
import tokenizers

import ortgdn
from ortgdn.tokenizer import Tokenizer
from support.checkpoints import CHATML, edit_json, nest_config

TEXT = "Cafe\u0301 \u0915\u093f 2024\r\n<think>it's</think> <|im_end|><|endoftext|><pad> <x><y>"


def added(content, special=True, **flags):
    return {"content": content, "special": special, "normalized": False, **flags}


def settings(**changes):
    return lambda folder: edit_json(folder / "tokenizer_config.json", **changes)


def write(name, values):
    return lambda folder: (folder / name).write_text(json.dumps(values))


def template(text):
    return lambda folder: (folder / "chat_template.jinja").write_text(text)


def add_to_file(*tokens):
    def edit(folder):
        saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        saved.add_special_tokens(list(tokens))
        saved.save(str(folder / "tokenizer.json"))

    return edit


def vocabulary_and_merges(folder):
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()


@pytest.fixture
def checkpoint(checkpoint):
    """With merges across the places where the split rules differ."""
    saved = json.loads((checkpoint / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    for merge, unused in zip([["ķ", "à"], ["2", "0"], ["Ã", "©"]], "ýþÿ", strict=True):
        vocabulary["".join(merge)] = vocabulary.pop(unused)
        saved["model"]["merges"].append(merge)
    edit_json(checkpoint / "tokenizer.json", **saved)
    return checkpoint


THINK = {"256": added("<|endoftext|>"), "257": added("<think>", False), "258": added("</think>")}
AS_IS = settings(tokenizer_class="TokenizersBackend")
FILES = {
    "Qwen2's class": [],
    "no class": [settings(tokenizer_class=None)],
    "the file as it is": [AS_IS],
    "a class that is overruled": [AS_IS, nest_config],
    "no config": [lambda folder: (folder / "tokenizer_config.json").unlink()],
    "tokens only in the config": [settings(added_tokens_decoder=THINK)],
    "tokens only in the config, file as it is": [AS_IS, settings(added_tokens_decoder=THINK)],
    "tokens only in the file": [add_to_file("<x>")],
    "a stale list of tokens": [add_to_file("<x>"), settings(added_tokens_decoder=THINK)],
    "a gap in the ids": [settings(added_tokens_decoder=THINK | {"262": added("<x>", lstrip=True)})],
    "named tokens that are new": [
        settings(eos_token="<|im_end|>", pad_token=added("<pad>") | {"__type": "AddedToken"})
    ],
    "additional tokens": [settings(additional_special_tokens=["<y>", "<x>"], unk_token=None)],
    "extra tokens by name": [settings(extra_special_tokens={"image_token": "<x>"})],
    "older files": [
        write("added_tokens.json", {"<think>": 257, "</think>": 258}),
        write("special_tokens_map.json", {"eos_token": added("<|im_end|>"), "pad_token": "<pad>"}),
    ],
    "no tokenizer.json": [vocabulary_and_merges, settings(added_tokens_decoder=THINK)],
    "special tokens are split": [settings(split_special_tokens=True)],
    "a prefix space": [settings(add_prefix_space=True)],
}


def exported(checkpoint):
    report = ortgdn.export(checkpoint, checkpoint.with_name("onnx"), device="cpu", check=False)
    return report, json.loads((report.folder / "genai_config.json").read_text())


@pytest.mark.parametrize("form", FILES)
def test_tokens_are_transformers(form, checkpoint):
    for edit in FILES[form]:
        edit(checkpoint)
    (checkpoint / "chat_template.jinja").write_text(
        "{{ eos_token }}{{ pad_token }}{{ image_token }}"
    )
    transformers = pytest.importorskip("transformers")
    oracle = transformers.AutoTokenizer.from_pretrained(checkpoint)
    report, genai = exported(checkpoint)
    expected, chat = oracle(TEXT)["input_ids"], [{"role": "user", "content": ""}]
    for tokenizer in (Tokenizer(checkpoint), Tokenizer(report.folder)):
        assert tokenizer.encode(TEXT) == expected
        assert tokenizer.decode(expected) == oracle.decode(expected)
        assert tokenizer.render(chat) == oracle.apply_chat_template(chat, tokenize=False)
    assert transformers.AutoTokenizer.from_pretrained(report.folder).encode(TEXT) == expected
    assert oracle.eos_token_id in genai["model"]["eos_token_id"]
    assert genai["model"]["pad_token_id"] == (oracle.pad_token_id or 256)


@pytest.mark.parametrize(
    ("edits", "note"),
    [
        (FILES["a gap in the ids"], "the added token <x> (262) gets 259"),
        (FILES["a stale list of tokens"], "<x> (257) is not in tokenizer_config.json"),
        ([settings(pretokenize_regex=r"\w+")], "not by pretokenize_regex"),
        ([add_to_file(*(f"<{i}>" for i in range(8)))], "ids up to 264, but the model only 264"),
        ([template(CHATML)], "ends replies with <|im_end|>, which is not one token"),
        ([template("{% if %}")], "the chat template fails"),
    ],
)
def test_files_that_disagree_get_a_note(edits, note, checkpoint):
    for edit in edits:
        edit(checkpoint)
    assert note in " ".join(exported(checkpoint)[0].notes)


TURNS = add_to_file("<|im_start|>", "<|im_end|>")
STOPS = {
    "generation_config.json": ([write("generation_config.json", {"eos_token_id": [8, 9]})], {8, 9}),
    "beside text_config": (
        [nest_config, lambda f: edit_json(f / "config.json", eos_token_id=7)],
        {7},
    ),
    "tokenizer_config.json": ([TURNS, settings(eos_token="<|im_end|>")], {258}),
    "special_tokens_map.json": (
        [
            settings(added_tokens_decoder=THINK),
            write("special_tokens_map.json", {"eos_token": "</think>"}),
        ],
        {258},
    ),
    "stop_strings": (
        [TURNS, write("generation_config.json", {"stop_strings": "<|im_end|>"})],
        {258},
    ),
    "the template": ([TURNS, template(CHATML)], {258}),
    "a template without an end": ([TURNS, template("{{ messages | tojson }}")], set()),
    "outside the vocabulary": ([write("generation_config.json", {"eos_token_id": 9999})], set()),
}


@pytest.mark.parametrize("place", STOPS)
def test_stop_tokens_come_from_every_place(place, checkpoint):
    edits, expected = STOPS[place]
    for edit in edits:
        edit(checkpoint)
    assert set(exported(checkpoint)[1]["model"]["eos_token_id"]) == {256, *expected}
