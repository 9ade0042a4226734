"""`--recipe calibrated`, from the text to the folder."""

import argparse
import inspect
import textwrap
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import ortgdn
from ortgdn import modelfile
from ortgdn.cli import app
from ortgdn.evaluate import evaluate
from ortgdn.export import matrix
from ortgdn.export.calibrate import calibration, writing
from ortgdn.export.calibrate.text import Text
from ortgdn.export.synthetic import write_byte_tokenizer
from ortgdn.folder import EMBEDDING_FILE, MODEL_FILE, TOWER_FILE
from ortgdn.tokenizer import Tokenizer
from support import qwen4, releases
from support.checkpoints import (
    copy_of,
    greedy_cases,
    random_checkpoint,
    relative_error,
    transformers_model,
)
from support.decoders import BareDecoder
from support.drafters import add_tensors, drafts_of
from support.folders import contents
from support.vision import seeing_checkpoint

CALIBRATED = {"quantize": "int4", "recipe": "calibrated"}
SHORT = {"num_hidden_layers": 2, "full_attention_interval": 2, "max_position_embeddings": 48}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TEXT = inspect.getsource(argparse)[:3000] + "naïve 日本語\n"


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(calibration, "_TOKENS_A_COLUMN", 8)


@pytest.fixture
def source(tmp_path, brief):
    return random_checkpoint(tmp_path / "checkpoint", **SHORT)


def calibrate(source, folder, **choices):
    return ortgdn.export(source, folder, **{"device": "cpu", **CALIBRATED, **choices})


def spy(monkeypatch, owner, name):
    """The arguments and the result of each call."""
    calls, function = [], getattr(owner, name)

    def spying(*arguments):
        calls.append((*arguments, function(*arguments)))
        return calls[-1][-1]

    monkeypatch.setattr(owner, name, spying)
    return calls


def write_family(family, folder):
    if family == "dense":
        return random_checkpoint(folder, **SHORT, tie_word_embeddings=True)
    if family == "qwen4":
        sizes = SHORT | qwen4.EXPERTS | {"ple_layer_ids": [1], "indexer_n_heads": 2}
        sizes |= {"indexer_kv_heads": 1, "indexer_compress_ratio": 4}
        model = qwen4.transformers_model("Qwen4Exp", **sizes)
    else:
        model = transformers_model(family, **SHORT, norm_topk_prob=False)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["dense", "moe", "next", "qwen4"])
def test_each_family_loses_less_in_no_more_bits(family, brief, tmp_path, monkeypatch):
    source, choices = write_family(family, tmp_path / "checkpoint"), {"logits": "all"}
    written = spy(monkeypatch, calibration, "write_rows")
    priced = spy(monkeypatch, calibration, "Divergence")
    ours = calibrate(source, tmp_path / "ours", **choices)
    searched = calibrate(source, tmp_path / "searched", recipe="searched", **choices)
    ortgdn.export(source, tmp_path / "exact", device="cpu", **choices)
    assert ours.bits_per_weight <= searched.bits_per_weight
    assert contents(ours.folder).keys() == contents(searched.folder).keys()

    def logits(name, ids, **options):
        return BareDecoder(tmp_path / name, **options).in_pieces(ids, [])

    # The calibration saw the float model. Qwen4's gates and table are rounded in it.
    rows, [(head, hidden, _)] = written[0][-1], priced
    expected = logits("exact", rows[-(len(rows) // 8) :]).reshape(-1, head.rows)[: len(hidden)]
    wrong = relative_error(hidden @ head.whole().T, expected)
    assert wrong < (0.1 if family == "qwen4" else 1e-4)

    ids = np.random.default_rng(1).integers(256, size=(16, 48))
    errors = [
        np.square(logits(name, ids, library=library) - logits("exact", ids)).mean()
        for name, library in (("ours", True), ("ours", False), ("searched", True))
    ]
    assert max(errors[:2]) < errors[2]


@pytest.mark.parametrize("name", ["target", "moe"])
def test_a_trained_model_loses_less_and_still_drafts(name, test_data, tmp_path):
    source, text, heads = test_data / f"checkpoints/trained_{name}", tmp_path / "text", {}
    if name == "target":
        mtp = load_file(test_data / "checkpoints/trained_mtp/mtp.safetensors")
        source = add_tensors(copy_of(source, tmp_path / "checkpoint"), mtp)
        heads = {"drafter": test_data / "checkpoints/trained_dflash"}
    text.write_text(inspect.getsource(textwrap)[:12000])
    exact = ortgdn.export(source, tmp_path / "exact", device="cpu", check=False).folder
    ours = calibrate(source, tmp_path / "ours", **heads)
    searched = calibrate(source, tmp_path / "searched", recipe="searched", check=False)
    divergences = [evaluate(each.folder, text, exact, context=256).kl for each in (ours, searched)]
    assert divergences[0] < 0.85 * divergences[1]
    assert ours.bits_per_weight <= searched.bits_per_weight
    assert len(set(ours.notes)) == len(ours.notes)
    prompts = [case["prompt"] for case in greedy_cases(test_data)]
    for kind in ("mtp", "dflash") if heads else ():
        engine = ortgdn.Engine(ours.folder, draft=kind, threads=1, fixed_drafts=True)
        runs = drafts_of(engine, prompts, max_new_tokens=64)
        assert sum(len(drafts) for _, drafts in runs) < 0.7 * 3 * 64


def test_the_text_follows_the_models_own_logits_and_template(source, tmp_path, monkeypatch):
    (source / "chat_template.jinja").write_text(TEMPLATE)
    monkeypatch.setattr(writing, "_SECTION_BYTES", 5000)
    monkeypatch.setattr(writing, "_LONGEST_QUESTION", 5)
    written = spy(monkeypatch, calibration, "write_rows")
    draws = spy(monkeypatch, writing._Row, "next_token")
    calibrate(source, tmp_path / "ours", check=False)
    searched = calibrate(source, tmp_path / "searched", recipe="searched", logits="all").folder
    rows, tokenizer = written[0][-1], Tokenizer(source)
    given = np.array([logits for row, logits, _ in draws if row is draws[1][0]][1:])
    expected = BareDecoder(searched).in_pieces(rows[1:2, :-1], [])[0]
    assert relative_error(given, expected) < 0.03
    chat, plain = (tokenizer.decode(row.tolist()) for row in rows[:2])
    assert chat.startswith("user: ")
    assert "<|endoftext|>assistant:" in chat
    assert "user:" not in plain
    assert len(np.unique(rows, axis=0)) == len(rows)


def test_the_same_command_gives_the_same_bytes_on_any_cores(brief, tmp_path, monkeypatch):
    source = write_family("moe", tmp_path / "checkpoint")
    calibrate(source, tmp_path / "first", check=False)
    monkeypatch.setattr(matrix, "processors", lambda: 5)
    calibrate(source, tmp_path / "second", check=False)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


def test_an_expert_that_no_token_reaches_is_searched(brief, tmp_path):
    source = write_family("moe", tmp_path / "checkpoint")
    tensors = load_file(source / "model.safetensors")
    router = next(tensors[name] for name in tensors if name.endswith("layers.0.mlp.gate.weight"))
    router[:] = 0  # of equal experts, the first two win
    save_file(tensors, source / "model.safetensors")
    codes = []
    for recipe in ("calibrated", "searched"):
        folder = calibrate(source, tmp_path / recipe, recipe=recipe, block_size=32).folder
        stored = modelfile.load(folder).graph.initializers
        codes.append(stored["layers.0.mlp.experts.gate_up_proj.codes"].const_value.numpy())
    assert list(map(np.array_equal, *codes)) == [False, False, True, True]


@pytest.mark.parametrize("choices", [{"device": "cuda"}, {"ops": "contrib", "draft_tokens": 3}])
def test_other_layouts_are_calibrated_too(choices, source, tmp_path):
    """An export for CUDA needs no GPU. It has one matrix for the gate and the up rows."""
    name = "layers.0.mlp.gate_up_proj" if "device" in choices else "layers.0.mlp.up_proj"
    stored = []
    for recipe in ("calibrated", "searched"):
        report = calibrate(source, tmp_path / recipe, recipe=recipe, block_size=32, **choices)
        stored.append(modelfile.load(report.folder).graph.initializers)
    assert stored[0].keys() == stored[1].keys()
    assert not np.array_equal(*(each[f"{name}.codes"].const_value.numpy() for each in stored))


def test_the_tower_stays_and_genai_embeds_with_the_calibrated_head(brief, tmp_path):
    sizes = {"num_hidden_layers": 2, "full_attention_interval": 2, "tie_word_embeddings": True}
    source = seeing_checkpoint(tmp_path / "checkpoint", **sizes)
    (file := tmp_path / "text").write_text(TEXT, encoding="utf-8")
    ours = calibrate(source, tmp_path / "ours", calibration=file, genai_images=True).folder
    searched = calibrate(source, tmp_path / "searched", recipe="searched", check=False).folder
    assert len({(folder / f"{TOWER_FILE}.data").read_bytes() for folder in (ours, searched)}) == 1
    head, embedding, uncalibrated = (
        modelfile.load(path).graph.initializers["embed_tokens.codes"].const_value.tobytes()
        for path in (ours / MODEL_FILE, ours / EMBEDDING_FILE, searched / MODEL_FILE)
    )
    assert head == embedding != uncalibrated


def test_a_release_keeps_its_integers_and_the_rest_is_calibrated(source, tmp_path):
    integers = releases.compressed_tensors("W4A16", "pack-quantized", group_size=32)
    release, _ = releases.write_release(source, tmp_path, *integers)
    stored = []
    for recipe in ("calibrated", "searched"):
        report = calibrate(release, tmp_path / recipe, recipe=recipe, block_size=32)
        stored.append(modelfile.load(report.folder).graph.initializers)
    for name, kept in (("layers.0.mlp.down_proj", True), ("lm_head", False)):
        codes = (each[f"{name}.codes"].const_value.numpy() for each in stored)
        assert np.array_equal(*codes) == kept


def test_a_text_as_windows_saves_it_gives_the_clean_result(source, tmp_path):
    saved = {"clean": TEXT, "windows": "\ufeff" + TEXT.replace("\n", "\r\n"), "other": TEXT[::-1]}
    for name, text in saved.items():
        (file := tmp_path / f"{name}.txt").write_bytes(text.encode())
        calibrate(source, tmp_path / name, calibration=file, check=False)
    assert contents(tmp_path / "clean") == contents(tmp_path / "windows")
    assert contents(tmp_path / "clean") != contents(tmp_path / "other")


def test_a_text_that_repeats_itself_gives_the_searched_weights(source, tmp_path):
    (file := tmp_path / "text").write_text("a" * 600)
    report = calibrate(source, tmp_path / "ours", calibration=file, check=False)
    searched = calibrate(source, tmp_path / "searched", recipe="searched", check=False)
    assert any("100% of the weights got the searched rounding" in note for note in report.notes)
    assert any("a longer text would lose less" in note for note in report.notes)
    data = [(each.folder / "model.onnx.data").read_bytes() for each in (report, searched)]
    assert data[0] == data[1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot read the calibration text .* No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (b"Too short.", "has 10 tokens, but calibration needs 192"),
        (TEXT.encode("utf-16"), "is not UTF-8"),
        (TEXT[:3000].encode("utf-16-le"), "is not UTF-8"),
        (TEXT.encode() * 500 + "é".encode("cp1252"), "is not UTF-8"),
    ],
    ids=["missing", "empty", "only a mark", "tiny", "utf-16", "unmarked utf-16", "late cp1252"],
)
def test_an_unusable_text_is_refused(data, message, source, tmp_path):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    before = contents(tmp_path)
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        calibrate(source, tmp_path / "onnx", calibration=tmp_path / "text")
    assert contents(tmp_path) == before


def test_a_huge_text_is_sampled_all_over_and_never_held(tmp_path):
    write_byte_tokenizer(tmp_path)
    (file := tmp_path / "text").write_text("".join(f"{c} " * 2_000_000 for c in "abcde"))
    tracemalloc.start()
    text = Text(file)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < file.stat().st_size / 5
    tokenizer = Tokenizer(tmp_path)
    assert set(tokenizer.decode(text.rows(tokenizer, 264, 64, 16).ravel().tolist())) == {*"abcde "}


@pytest.mark.parametrize("own_text", [False, True])
def test_weights_that_are_not_finite_are_refused(own_text, source, tmp_path):
    tensors = load_file(source / "model.safetensors")
    next(tensors[name] for name in tensors if "layers.0.mlp.up_proj" in name)[3, 3] = np.nan
    save_file(tensors, source / "model.safetensors")
    (file := tmp_path / "text").write_text(TEXT, encoding="utf-8")
    with pytest.raises(ortgdn.OrtgdnError, match="not finite: the checkpoint is damaged"):
        calibrate(source, tmp_path / "onnx", calibration=file if own_text else None)
    assert not (tmp_path / "onnx").exists()


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"recipe": "calibrated"}, "give --quantize int4"),
        ({"recipe": "calibrated", "quantize": "int8"}, "give --quantize int4"),
        ({"quantize": "int4", "calibration": "text"}, "give --recipe calibrated too"),
    ],
)
def test_choices_that_would_be_ignored_are_refused(choices, message, tmp_path):
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        ortgdn.export(tmp_path / "nothing", tmp_path / "onnx", **choices)


def test_each_stage_of_the_progress_ends_at_its_total(source, tmp_path):
    calls = []
    calibrate(source, tmp_path / "onnx", calibration_progress=lambda *call: calls.append(call))
    left = {stage: total - done for stage, done, total in calls}
    assert list(left.values()) == [0, 0, 0]


def test_the_command_mentions_the_recipe_and_shows_its_progress(source, tmp_path):
    command = ["export", str(source), str(tmp_path / "onnx"), "--device=cpu", "--quantize=int4"]
    assert "--recipe calibrated" in CliRunner().invoke(app, command).stdout
    result = CliRunner().invoke(app, [*command, "--recipe=calibrated"])
    assert result.exit_code == 0
    assert "--recipe calibrated" not in result.stdout
    for line in ("Writing calibration text: 50%", "Calibrating: 100%"):
        assert line in result.stderr
