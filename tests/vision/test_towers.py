"""The tower's export, for each family and dtype, and the folders of other builders."""

import ctypes
import json
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import safetensors.numpy

import ortgdn
from ortgdn import modelfile
from ortgdn.chat.content import take_media
from ortgdn.chat.history import template_messages
from ortgdn.tokenizer import Tokenizer
from ortgdn.vision.settings import VisionSettings
from ortgdn.vision.sources import Reader
from ortgdn.vision.tower import Tower
from support.bench import bench_json
from support.checkpoints import SMALL, copy_of, edit_json
from support.drafters import add_tensors, drafts_of
from support.engines import finish
from support.genai import needs_genai
from support.media import VIDEO, encoded, noise
from support.memory import needs_proc
from support.qwen4 import EXPERTS, SIZES
from support.vision import (
    IMAGE_PAD,
    ROTARY,
    TOKEN_IDS,
    TOWER,
    VIDEO_PAD,
    add_processor,
    answered,
    ask,
    assert_same,
    engine_on,
    recorded_cases,
    seeing_checkpoint,
    tower_inputs,
    user,
)

CHAT = [user("See ", noise(0, 160, 96), " and ", VIDEO, noise(1, 32, 160), "?")]
_MOE = {key: value for key, value in EXPERTS.items() if "ngram" not in key}
FAMILIES = {
    "Qwen3_5": SMALL | {"intermediate_size": 96},
    "Qwen3_5Moe": SMALL | _MOE,
    "Qwen4": SIZES | {"intermediate_size": 96},
    "Qwen4Exp": SIZES
    | EXPERTS
    | {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_compress_ratio": 4}
    | {"ple_layer_ids": [1], "eos_token_id": 256},
}


def transformers_model(prefix):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if not (kind := getattr(transformers, f"{prefix}ForConditionalGeneration", None)):
        pytest.skip(f"transformers {transformers.__version__} has no {prefix}")
    text = FAMILIES[prefix] | {"rope_parameters": {"rope_type": "default"} | ROTARY}
    model = kind(kind.config_class(text_config=text, vision_config=TOWER, **TOKEN_IDS))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            gain = "linear_attn.norm" in name or ("visual" in name and "norm" in name)
            parameter.normal_(-1.0 if "A_log" in name else gain, 0.5 if "conv1d" in name else 0.1)
    return model.eval()


def transformers_run(model, request, pixels):
    """Over the whole of a request. `pixels` are those of its pictures."""
    torch, ids = pytest.importorskip("torch"), np.array([request.tokens])
    kinds = (ids == IMAGE_PAD) + 2 * (ids == VIDEO_PAD)
    kinds[:, request.prompt_length :] = 0
    inputs = {"input_ids": ids, "mm_token_type_ids": kinds}
    for frames, values, grids in ((1, "", "image"), (2, "_videos", "video")):
        own = [tower_inputs(each, VisionSettings()) for each in pixels if len(each) == frames]
        rows, grid = map(np.concatenate, zip(*own, strict=True))
        grid = grid if frames == 1 else grid[:1] * [len(own), 1, 1]
        inputs |= {f"pixel_values{values}": rows, f"{grids}_grid_thw": grid}
    with torch.no_grad():
        inputs = {name: torch.from_numpy(x) for name, x in inputs.items()}
        return model(**inputs, use_cache=False).logits[0].log_softmax(-1).numpy()


def assert_is_transformers(engine, model, tolerance):
    request = ask(engine, CHAT, logit_bias={IMAGE_PAD: -99, VIDEO_PAD: -99})
    pixels = [picture.pixels for picture in request.pictures.values()]
    finish(engine)
    scores = transformers_run(model, request, pixels)[request.prompt_length - 1 :]
    expected = scores[np.arange(8), request.new_tokens]
    np.testing.assert_allclose([x.logprob for x in request.logprobs], expected, atol=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_sees_what_transformers_does(family, device, tolerance, tmp_path):
    (model := transformers_model(family)).save_pretrained(tmp_path / "in")
    report = ortgdn.export(
        add_processor(tmp_path / "in"), tmp_path / "out", device=device, dtype="fp32"
    )
    assert_is_transformers(engine_on(report.folder, prefill_chunk=11), model, tolerance)


def test_an_adapter_is_merged_into_the_tower(tmp_path):
    peft, model = pytest.importorskip("peft"), transformers_model("Qwen3_5")
    model.save_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(r=2, target_modules=["qkv", "linear_fc2"], init_lora_weights=False)
    (model := peft.get_peft_model(model, settings)).save_pretrained(tmp_path / "adapter")
    base = add_processor(tmp_path / "base")
    report = ortgdn.export(tmp_path / "adapter", tmp_path / "out", base=base, device="cpu")
    assert_is_transformers(engine_on(report.folder), model.eval(), 2e-4)


def test_the_mtp_head_turns_by_the_requests_own_positions(exports):
    """Its first guess follows the positions that the target had, and each later one counts on."""
    engine, bound = engine_on(exports("cpu"), draft="mtp", fixed_drafts=True, draft_tokens=3), []
    [session] = engine.runner._sequel.sessions
    run = session.run

    def spy(length):
        turns, advance = (session._bound[name] for name in ("turns", "turns_advance"))
        words = [(ctypes.c_int32 * x.shape[0]).from_address(x.address) for x in (turns, advance)]
        bound.append(np.reshape(words[0], (3, -1)) + words[1])
        run(length)

    session.run = spy
    [(request, _)] = drafts_of(engine, ["a<|image_pad|>b"], images=[noise(0)], max_new_tokens=6)
    np.testing.assert_array_equal(bound[0], request.positions)
    assert [each.tolist() for each in bound[1:3]] == [[[5]] * 3, [[6]] * 3]
    assert bound[3].tolist() == [[5, 6, 7, 8]] * 3


@pytest.mark.parametrize(
    "choices", [{"dtype": "fp16"}, {"dtype": "bf16"}, {"quantize": "int8"}], ids=str
)
def test_a_tower_in_half_precision_does_not_overflow(checkpoint, device, tmp_path, choices):
    source = copy_of(checkpoint, tmp_path / "in")
    tensors = safetensors.numpy.load_file(source / "model.safetensors")
    for name in ("linear_fc1", "linear_fc2"):  # the weights fit fp16, and their products do not
        tensors[f"model.visual.blocks.0.mlp.{name}.weight"] *= 2000
    safetensors.numpy.save_file(tensors, source / "model.safetensors")
    rows, sizes = [], []
    for place, own in (("cpu", {}), (device, choices)):
        out = ortgdn.export(
            source, tmp_path / str(len(rows)), device=place, check=False, **own
        ).folder
        rows.append(Tower(out / "vision.onnx", VisionSettings(), place)(np.array(noise(0))[None]))
        sizes.append((out / "vision.onnx.data").stat().st_size)
    assert np.linalg.norm(rows[1] - rows[0]) < 0.03 * np.linalg.norm(rows[0])
    assert sizes[1] < 0.6 * sizes[0]


def test_no_tower_for_cuda_computes_in_fp16(checkpoint, tmp_path):
    report = ortgdn.export(checkpoint, tmp_path, device="cuda", dtype="fp16", check=False)
    weights = modelfile.load(tmp_path / "vision.onnx").graph.initializers.values()
    assert {weight.dtype for weight in weights} == {ir.DataType.BFLOAT16}
    assert any("tower runs in bf16" in note for note in report.notes)


@needs_proc
def test_memory_is_linear_in_the_patches(exports):
    """One head's scores for these 8,192 patches would take 256 MiB."""
    script = """
import resource, sys, numpy
from ortgdn.vision.settings import VisionSettings
from ortgdn.vision.tower import Tower
tower, pixels = Tower(sys.argv[1], VisionSettings(), "cpu", 1), numpy.ones((1, 1024, 2048, 3), "B")
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert tower(pixels).shape == (2048, 64)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    command = [sys.executable, "-c", script, exports("cpu") / "vision.onnx"]
    assert int(subprocess.check_output(command)) < 100 * 1024


def test_without_its_tower_a_folder_is_the_same_for_text_and_refuses_images(checkpoint, tmp_path):
    ortgdn.export(checkpoint, tmp_path, device="cpu", check=False, genai_images=True)
    ortgdn.export(checkpoint, tmp_path, device="cpu", check=False)
    files = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    report = ortgdn.export(checkpoint, tmp_path, device="cpu", check=False, vision=False)
    after = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    changed = {name for name in files if files[name] != after.get(name)}
    assert changed == {"vision.onnx", "vision.onnx.data", "ortgdn.json"}
    assert not [name for name in after if name.startswith(("vision", "embedding", "genai_pro"))]
    assert "skipped the vision tower" in report.notes
    with pytest.raises(ortgdn.OrtgdnError, match=r"no vision tower.*without --no-vision"):
        ask(engine_on(tmp_path), CHAT)


def test_a_bad_tower_costs_no_model_for_text(checkpoint, tmp_path):
    source = copy_of(checkpoint, tmp_path / "in")
    add_tensors(source, {"model.visual.merger.norm.bias": np.full(48, np.nan, "f")})
    assert (
        "tower failed the self-check"
        in ortgdn.export(source, tmp_path / "out", device="cpu").notes[-1]
    )
    edit_json(source / "config.json", vision_config=TOWER | {"intermediate_size": 8})
    report = ortgdn.export(source, tmp_path / "out", device="cpu", check=False)
    assert any("tower does not fit" in note and "linear_fc1" in note for note in report.notes)
    assert not (report.folder / "vision.onnx").exists()
    with pytest.raises(ortgdn.OrtgdnError, match="needs a checkpoint with a vision tower"):
        ortgdn.export(source, tmp_path / "out", device="cpu", genai_images=True)


@pytest.mark.parametrize(
    ("tied", "choices"),
    [(False, {}), (True, {"quantize": "int4"}), (True, {"ops": "contrib"})],
    ids=str,
)
def test_three_models_answer_as_one_does(tied, choices, device, tolerance, tmp_path):
    source, requests = seeing_checkpoint(tmp_path / "in", tie_word_embeddings=tied, mtp=True), []
    for apart in (False, True):
        options = choices | {"device": device, "dtype": "fp32", "genai_images": apart}
        folder = ortgdn.export(source, tmp_path / str(apart), check=False, **options).folder
        requests.append(answered(engine_on(folder, draft="mtp", fixed_drafts=True), CHAT))
    assert_same(*requests, tolerance)
    one, three = (
        [n.op_type for n in modelfile.load(tmp_path / str(apart)).graph if n.domain == "ai.ortgdn"]
        for apart in (False, True)
    )
    assert sorted(one) == sorted(three)


MASKED_SCATTER = """
<ir_version: 10, opset_import: ["" : 18]>
embed (int64[b, s] input_ids, float[n, 64] image_features) => (float[b, s, 64] inputs_embeds) {
    pad = Constant<value_int = 261>()
    all = Constant<value_ints = [-1]>()
    text = Gather(table, input_ids)
    shape = Shape(text)
    mask = Equal(input_ids, pad)
    column = Unsqueeze(mask, all)
    wide = Expand(column, shape)
    flags = Reshape(wide, all)
    found = NonZero(flags)
    places = Transpose(found)
    flat = Reshape(text, all)
    rows = Reshape(image_features, all)
    mixed = ScatterND(flat, places, rows)
    inputs_embeds = Reshape(mixed, shape)
}"""


def test_another_builders_embedding_runs_or_is_named(checkpoint, exports, tmp_path):
    folder = ortgdn.export(
        checkpoint, tmp_path, device="cpu", check=False, genai_images=True
    ).folder
    table = safetensors.numpy.load_file(checkpoint / "model.safetensors")[
        "model.embed_tokens.weight"
    ]
    config = json.loads((folder / "genai_config.json").read_text())
    for part, name in (("decoder", "model.onnx"), ("embedding", "embedding.onnx")):
        (folder / part).mkdir()
        for file in folder.glob(f"{name}*"):
            file.rename(folder / part / file.name)
        config["model"][part]["filename"] = f"{part}/{name}"
    edit_json(folder / "genai_config.json", **config)
    (folder / "ortgdn.json").unlink()

    def with_embedding(text):
        model = onnx.parser.parse_model(text)
        model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
        onnx.save(model, folder / "embedding/embedding.onnx")
        return engine_on(folder)

    expected = answered(engine_on(exports("cpu")), CHAT)
    assert_same(answered(with_embedding(MASKED_SCATTER), CHAT), expected)
    with pytest.raises(ortgdn.OrtgdnError, match=r"the embedding .* at its Add node"):
        with_embedding(MASKED_SCATTER.replace("ScatterND(flat, places, rows)", "Add(flat, rows)"))
    config["model"]["vision"]["filename"] = "../vision.onnx"
    edit_json(folder / "genai_config.json", **config)
    with pytest.raises(ortgdn.OrtgdnError, match="a file in the folder"):
        engine_on(folder)


# In a process of its own, since it loads a second copy of the runtime.
GENAI = """
import json, sys
import onnxruntime_genai as og

model, results = og.Model(sys.argv[1]), []
processor = model.create_multimodal_processor()
for prompt, files, length in json.loads(sys.argv[2]):
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=length, do_sample=False)
    generator = og.Generator(model, params)
    generator.set_inputs(processor(prompt, images=og.Images.open(*files) if files else None))
    while not generator.is_done():
        generator.generate_next_token()
    results.append(generator.get_sequence(0).tolist())
print(json.dumps(results))
"""


def genai_tokens(folder, chats, lengths, tmp_path):
    tokenizer, jobs = Tokenizer(folder), []
    for chat, length in zip(chats, lengths, strict=True):
        messages, files = template_messages(chat, later_system=False), []
        for part in take_media(messages):
            files.append(tmp_path / f"{len(jobs)}-{len(files)}.png")
            files[-1].write_bytes(Reader()(part["image"]))
        jobs.append((tokenizer.render(messages), [*map(str, files)], length))
    return json.loads(
        subprocess.check_output([sys.executable, "-c", GENAI, folder, json.dumps(jobs)])
    )


@needs_genai
def test_onnxruntime_genai_sees_what_the_engine_does(checkpoint, exports, tmp_path):
    chats = [user(encoded(noise(0)), " or ", encoded(noise(1, 64, 160)))], [user("Text")]
    expected = [answered(engine_on(exports("cpu")), chat).tokens for chat in chats]
    folder = ortgdn.export(checkpoint, tmp_path / "out", device="cpu", genai_images=True).folder
    assert genai_tokens(folder, chats, [*map(len, expected)], tmp_path) == expected


@needs_genai
def test_onnxruntime_genai_gives_the_recorded_tokens(test_data, tmp_path):
    """But for the cases in which its own preprocessing differs, and video."""
    source, cases = recorded_cases(test_data)
    apart = {"tie", "strip", "rgba", "exif", "video", "image_and_video"}
    chats = [cases[name]["messages"] for name in cases if name not in apart]
    expected = [cases[n]["prompt_ids"] + cases[n]["tokens"] for n in cases if n not in apart]
    folder = ortgdn.export(source, tmp_path / "out", device="cpu", genai_images=True).folder
    assert genai_tokens(folder, chats, [*map(len, expected)], tmp_path) == expected


def test_bench_times_a_tower(folder, device):
    for model in (folder, "0.8b --layers 1"):
        [row] = bench_json(f"--model {model} --image 70x64 --device {device} --threads 1")["images"]
        assert (row["image"], row["tokens"]) == ("64x64", 4)
        assert row["tower_ms"] > 0


def test_a_tower_in_fp8_is_not_counted_as_the_decoders_loss(tmp_path):
    torch, files = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    file = seeing_checkpoint(tmp_path / "in") / "model.safetensors"
    tensors, name = files.load_file(file), "model.visual.blocks.0.mlp.linear_fc1.weight"
    files.save_file(tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, file)
    notes = ortgdn.export(file.parent, tmp_path / "out", device="cpu").notes
    assert any("kept the vision tower" in note for note in notes)
    assert not any("no op takes" in note for note in notes)
