"""MTP and DFlash. A wrong drafter still gives the right text, so these check the drafts."""

import json

import pytest
import safetensors.numpy

import ortgdn
from support.checkpoints import (
    copy_of,
    edit_json,
    greedy_cases,
    random_checkpoint,
    random_ids,
    transformers_model,
)
from support.drafters import add_random_mtp, add_tensors, drafts_of, random_dflash
from support.engines import alone, has_recorded


@pytest.fixture(scope="module", params=["mtp", "dflash", "dflash2"])
def trained_head(request, test_data, tmp_path_factory):
    """The kind, the arguments that export it, and its recorded steps."""
    source, own = (test_data / f"checkpoints/trained_{name}" for name in ("target", request.param))
    arguments = {"source": source, "drafter": own}
    if request.param == "mtp":
        source = copy_of(source, tmp_path_factory.mktemp("mtp") / "checkpoint")
        arguments = {
            "source": add_tensors(source, safetensors.numpy.load_file(own / "mtp.safetensors"))
        }
    return request.param.rstrip("2"), arguments, json.loads((own / "drafts.json").read_text())


def load(folder, kind, arguments, engine=(), **choices):
    ortgdn.export(out_dir=folder, check=False, **arguments, **choices)
    return ortgdn.Engine(folder, draft=kind, threads=1, **{"fixed_drafts": True} | dict(engine))


def test_every_recorded_draft(trained_head, test_data, device, tmp_path):
    kind, arguments, recorded = trained_head
    engine, cases = (
        load(tmp_path, kind, arguments, device=device, dtype="fp32"),
        greedy_cases(test_data),
    )
    prompts, count = [case["prompt"] for case in cases], len(cases[0]["tokens"])

    def check(runs):
        for (request, drafts), case, steps in zip(runs, cases, recorded, strict=True):
            assert request.new_tokens[:count] == case["tokens"]
            expected = {step["after"]: step["drafts"] for step in steps["steps"]}
            assert {after: tokens for after, tokens in drafts.items() if after < count} == expected

    check([drafts_of(engine, [prompt], max_new_tokens=count + 8)[0] for prompt in prompts])
    engine.runner.writer.pads = engine.overlap = True
    check(drafts_of(engine, prompts, max_new_tokens=count + 8))


@pytest.mark.parametrize(
    "choices",
    [{"dtype": "bf16"}, {"quantize": "int8"}, {"quantize": "int4"}, {"ops": "contrib"}],
    ids=str,
)
def test_other_exports_still_draft_well(trained_head, test_data, device, tmp_path, choices):
    kind, arguments, _ = trained_head
    engine = load(tmp_path, kind, arguments, device=device, **choices)
    runs = drafts_of(
        engine, [case["prompt"] for case in greedy_cases(test_data)], max_new_tokens=64
    )
    assert sum(len(drafts) for _, drafts in runs) < 0.7 * 3 * 64
    assert has_recorded(engine) == (device == "cuda")


def test_sampling_gives_the_text_of_the_target_alone(trained_head, test_data, tmp_path):
    kind, arguments, _ = trained_head
    engine, prompt = (
        load(tmp_path, kind, arguments, device="cpu"),
        greedy_cases(test_data)[0]["prompt"],
    )
    options = {"temperature": 0.5, "top_k": 20, "presence_penalty": 0.1, "max_new_tokens": 80}
    expected, steps = alone(tmp_path), 0
    for seed in range(3):
        [(request, drafts)] = drafts_of(engine, [prompt], seed=seed, **options)
        assert request.new_tokens == expected(prompt, seed=seed, stop_tokens=(), **options)
        steps += len(drafts)
    assert steps < 0.9 * 3 * 80


def test_chunks_and_the_prefix_cache_leave_drafts_as_they_are(trained_head, test_data, tmp_path):
    kind, arguments, _ = trained_head
    whole = load(tmp_path, kind, arguments, {"prefix_cache": False}, device="cpu")
    chunked = ortgdn.Engine(tmp_path, draft=kind, fixed_drafts=True, prefill_chunk=50, threads=1)
    prompt = [token for case in greedy_cases(test_data) for token in case["tokens"]]
    runs = [drafts_of(e, [prompt], max_new_tokens=20)[0] for e in (whole, chunked, chunked)]
    assert [request.cached_tokens for request, _ in runs] == [0, 0, len(prompt) - 1]
    assert runs[0][1] == runs[1][1] == runs[2][1]


@pytest.mark.parametrize("family", ["dense", "moe", "next"])
def test_random_heads_match_transformers(family, tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    transformers_model(family).save_pretrained(source := tmp_path / "checkpoint")
    tokenizer = random_checkpoint(tmp_path / "bytes") / "tokenizer.json"
    (source / tokenizer.name).write_bytes(tokenizer.read_bytes())
    engine = load(tmp_path / "model", "mtp", {"source": add_random_mtp(source)}, device="cpu")
    [(request, drafts)] = drafts_of(engine, random_ids(1, 9), max_new_tokens=24)

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    head, ids = (
        transformers.modeling_layers.MtpModel.from_pretrained(model),
        torch.tensor([request.tokens]),
    )
    with torch.no_grad():
        hidden = model.model(ids).last_hidden_state
        for after, tokens in drafts.items():
            end = request.prompt_length + after
            expected, *_ = head(
                ids[:, 1:end], hidden[:, : end - 1], None, torch.arange(1, end)[None], None
            )
            assert tokens[0] == expected.item()
    assert len(drafts) > 15


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 128}, "another model: its hidden_size is 128, and this model's 64"),
        ({"vocab_size": 300}, "vocab_size is 300"),
        ({"num_target_layers": 32}, "num_target_layers is 32"),
        ({"architectures": ["Qwen3ForCausalLM"]}, "no DFlash drafter"),
        ({"dflash_config": {"target_layer_ids": [4]}}, "layers below 4"),
        ({"dflash_config": {"mask_token_id": 264}}, "mask_token_id"),
        ({"intermediate_size": 64}, "disagrees with the weights"),
        ({"layer_types": ["linear_attention"]}, "layer_types"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(small, tmp_path, changes, message):
    drafter = random_dflash(tmp_path / "drafter", small / "checkpoint", second=False)
    edit_json(drafter / "config.json", **changes)
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        ortgdn.export(small / "checkpoint", tmp_path / "model", device="cpu", drafter=drafter)


def test_a_new_export_keeps_no_drafter_of_the_old(tmp_path):
    source, folder = add_random_mtp(random_checkpoint(tmp_path / "checkpoint")), tmp_path / "model"
    drafter = random_dflash(tmp_path / "drafter", source, second=True)
    report = ortgdn.export(source, folder, device="cpu", drafter=drafter, check=False)
    assert "kept the multi-token prediction head, for --draft mtp" in report.notes
    assert (folder / "mtp.onnx.data").stat().st_size < 0.4 * (
        folder / "model.onnx.data"
    ).stat().st_size
    ortgdn.export(source, folder, device="cpu", mtp=False, check=False)
    assert {file.name for file in folder.glob("*.onnx*")} == {"model.onnx", "model.onnx.data"}
    for kind, remedy in (("mtp", "without --no-mtp"), ("dflash", "with --drafter")):
        with pytest.raises(ortgdn.OrtgdnError, match=remedy):
            ortgdn.Engine(folder, draft=kind)


def test_a_model_may_draft_for_one_with_more_added_tokens(small, tmp_path):
    folder = copy_of(small / "target", tmp_path / "later")
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    edit_json(
        folder / "tokenizer.json",
        added_tokens=[*added, added[-1] | {"id": added[-1]["id"] + 1, "content": "<new>"}],
    )
    generator = ortgdn.Generator(folder, draft=small / "target", fixed_drafts=True)
    assert generator.generate("<new>", max_new_tokens=9, stop_tokens=()).mean_accepted_length == 8
