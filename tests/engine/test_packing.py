"""The step graph gives the logits of the decoder that it comes from, whoever wrote that."""

import itertools
import json
import shutil

import numpy as np
import onnx_ir as ir
import pytest

import ortgdn
from ortgdn import modelfile, passes
from ortgdn.engine.loading import pack
from ortgdn.folder import ModelFolder
from ortgdn.graph.builder import END, Builder
from support.checkpoints import copy_of, random_checkpoint, random_ids
from support.decoders import BareDecoder
from support.engines import finish, forcing, has_recorded, log_softmax


def assert_logprobs(folder, ids, logits, tolerance, **options):
    """Force `ids` as two replies that run together, after prompts of 70 tokens and of 5."""
    engine = ortgdn.Engine(folder, prefill_chunk=32, **options)
    requests = []
    for row, start in zip(ids, (70, 5), strict=True):
        follow = forcing(row[start:], logits.shape[-1])
        forced = {"token_mask": follow, "logprobs": 0, "stop_tokens": (), "max_new_tokens": 30}
        requests.append(engine.add(row[:start], **forced))
    finish(engine)
    expected = log_softmax(logits)
    for row, request in enumerate(requests):
        places = np.arange(30) + request.prompt_length - 1
        wanted = expected[row, places, request.new_tokens]
        np.testing.assert_allclose(
            [each.logprob for each in request.logprobs], wanted, atol=tolerance
        )
    return engine


@pytest.mark.parametrize(
    "choices",
    [{}, {"logits": "all"}, {"draft_tokens": 3}, {"ops": "contrib"}, {"dtype": "bf16"}],
    ids=str,
)
def test_our_exports(device, tmp_path, choices):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    source, ids = random_checkpoint(tmp_path / "checkpoint", **sizes), random_ids(2, 100)
    ortgdn.export(
        source, tmp_path / "exact", device="cpu", logits="all", ops="contrib", check=False
    )
    ortgdn.export(
        source, tmp_path / "model", device=device, check=False, **{"dtype": "fp32"} | choices
    )
    logits = BareDecoder(tmp_path / "exact", library=False).in_pieces(ids, [])
    tolerance = (
        1e-4 if device == "cpu" and "dtype" not in choices else 3e-2 if "dtype" in choices else 3e-3
    )
    engine = assert_logprobs(tmp_path / "model", ids, logits, tolerance)
    assert has_recorded(engine) == (device == "cuda")


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("genai018_cpu_fp32", 1e-4),
        ("genai0132_cpu_fp32", 1e-4),
        ("genai018_cuda_fp16_gdn", 2e-2),
        ("genai018_cuda_paged", 2e-2),
    ],
)
def test_folders_from_onnxruntime_genai(test_data, device, tmp_path, name, tolerance):
    folder = copy_of(test_data / "exports" / name, tmp_path / "model")
    source = (
        test_data / "checkpoints" / json.loads((folder / "info.json").read_text())["checkpoint"]
    )
    shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")
    reference = np.load(source / "ref.npz")
    assert_logprobs(folder, reference["ids"], reference["logits"], tolerance, device=device)


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        *itertools.product(["41de000/int8_drafting", "41de000/bf16_contrib"], [None, "ngram"]),
        *itertools.product(["1fdf61e/moe_int8", "1fdf61e/fused_genai"], [None, "ngram"]),
        *itertools.product(["1fdf61e/int4_heads"], [None, "mtp", "dflash"]),
    ],
)
def test_released_folders(test_data, name, draft):
    folder = test_data / "released" / name
    case = json.loads((folder.parent / "greedy.json").read_text())
    generator = ortgdn.Generator(folder, draft=draft, fixed_drafts=True, overlap=True)
    generation = generator.generate(case["prompt"], max_new_tokens=12)
    assert generation.results[0].tokens == case["tokens"][folder.name]
    assert generation.mean_accepted_length > 1 or draft in (None, "ngram")


def test_the_step_graph_reads_the_folder_s_own_weights(small):
    folder = ModelFolder.open(small / "target")
    pack(model := modelfile.load(folder.model), folder, device="cpu")
    weights = [value.const_value for value in model.graph.initializers.values()]
    assert all(isinstance(x, ir.ExternalTensor) for x in weights if x.nbytes > 4096)
    assert not {"Shape", "GroupQueryAttention", "CumSum"} & {node.op_type for node in model.graph}


@pytest.mark.parametrize("verify_tokens", [0, 8])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_states_keep_a_log_on_cuda_and_for_drafts(small, target, verify_tokens):
    folder = ModelFolder.open(small / "target")
    pack(model := modelfile.load(folder.model), folder, device=target, verify_tokens=verify_tokens)
    ops = {node.op_type for node in model.graph}
    expected = "LoggedDeltaMixer" if target == "cuda" or verify_tokens else "GatedDeltaMixer"
    assert ops & {"GatedDeltaMixer", "StateCommit", "LoggedDeltaMixer"} == {expected}


@pytest.mark.parametrize(
    ("taps", "expected"),
    [([], [False, True]), (["layers.5.output"], [False, True]), (["layers.7.output"], [False] * 2)],
)
def test_only_a_last_layer_that_no_drafter_reads_may_skip_tokens(tmp_path, taps, expected):
    source = random_checkpoint(tmp_path / "checkpoint", num_hidden_layers=8)
    ortgdn.export(source, tmp_path / "model", device="cpu", check=False)
    folder = ModelFolder.open(tmp_path / "model")
    pack(model := modelfile.load(folder.model), folder, device="cpu", taps=taps)
    nodes = [node for node in model.graph if node.op_type == "GatedAttention"]
    assert ["rows" in {x.name for x in node.inputs if x} for node in nodes] == expected


def mix_tokens(graph):
    source = next(node for node in graph if node.op_type == "GatedAttention").inputs[2]
    source = source.producer().inputs[0]
    users = list(source.uses())
    softmax = ir.node("Softmax", [source], {"axis": 1}, name="mixes")
    source.producer().append(softmax)
    for node, index in users:
        node.replace_input_with(index, softmax.outputs[0])


def set_attribute(name, value):
    def change(graph):
        attention = next(node for node in graph if node.op_type == "GroupQueryAttention")
        attention.attributes.add(ir.convenience.convert_attribute(name, value))

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (mix_tokens, "Softmax node mixes may mix tokens"),
        (set_attribute("local_window_size", 8), "local_window_size=8"),
        (set_attribute("softcap", 30.0), "softcap=30"),
        (set_attribute("rotary_interleaved", 1), "rotary_interleaved=1"),
        (set_attribute("causal", 0), "causal=0"),
    ],
)
def test_what_the_step_graph_would_get_wrong_is_refused(small, tmp_path, change, message):
    folder = copy_of(small / "target", tmp_path / "model")
    model = modelfile.load(folder)
    if change is not mix_tokens:
        passes.StockProductsPass()(model)
    change(model.graph)
    modelfile.save(model, folder)
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        ortgdn.Engine(folder)


def edited(small, folder, name, change):
    """A copy of the small model, in which `change` stands between a value and its readers."""
    model, build = modelfile.load(copy_of(small / "target", folder)), Builder("edit")
    attention = next(node for node in model.graph if node.op_type == "GatedAttention")
    values = {"seqlens_k": attention.inputs[15], **ir.convenience.create_value_mapping(model.graph)}
    readers = list((value := values[name]).uses())
    new = change(build, value)
    for node, index in readers:
        node.replace_input_with(index, new)
    if value.is_graph_output():
        value.name, new.name, new.type, new.shape = "before", name, value.type, value.shape
        model.graph.outputs[model.graph.outputs.index(value)] = new
    model.graph.extend(build.nodes)
    model.graph.sort()
    modelfile.save(model, folder)
    return folder


def times(factor):
    return lambda build, x: build.op("Mul", x, build.constant(factor, ir.DataType.FLOAT))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "present.3.key",
            lambda b, x: b.slice(x, -4, END, 2),
            "present.3.key .* by the Slice node",
        ),
        ("present.3.value", times(0.5), "present.3.value .* by the Mul node"),
        ("past_key_values.3.value", times(0.5), "its past_value .* from the Mul node"),
        ("past.1.recurrent", times(0.5), "its past_recurrent .* from the Mul node"),
        (
            "seqlens_k",
            lambda b, x: b.op("Min", x, b.constant(300, ir.DataType.INT32)),
            "gets other seqlens_k than a request's own",
        ),
        (
            "layers.1.output",
            lambda b, x: b.op("Reshape", b.op("Softmax", b.reshape(x, [1, -1])), b.op("Shape", x)),
            "Softmax node .* may mix tokens",
        ),
        (
            "layers.1.output",
            lambda b, x: b.op("CumSum", x, b.constant(1)),
            "CumSum node .* is not known to treat each token alone",
        ),
    ],
)
def test_a_refusal_names_its_cause(small, tmp_path, name, change, message):
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        ortgdn.Engine(edited(small, tmp_path / "model", name, change))


@pytest.mark.parametrize("draft", [None, "ngram"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("logits", times(-1)),
        (
            "layers.1.output",
            lambda b, x: b.reshape(times(3)(b, b.reshape(x, [-1, 8])), [1, -1, 64]),
        ),
        ("layers.3.output", lambda b, x: b.unsqueeze(b.op("Gather", x, b.constant(-1), axis=1), 1)),
    ],
)
def test_an_edit_that_treats_tokens_alone_is_run(small, tmp_path, name, change, draft):
    folder, prompt = edited(small, tmp_path / "model", name, change), [1, 2, 3] * 4
    results = ortgdn.Generator(folder, draft=draft, fixed_drafts=True).generate(
        [[7] * 5, prompt], max_new_tokens=12, stop_tokens=()
    )
    assert results.results[1].tokens == BareDecoder(folder).greedy(prompt, 12)
