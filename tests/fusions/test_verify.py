"""What `compare` takes for agreement."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ortgdn import OrtgdnError, compare
from ortgdn.fusions.layer import Geometry
from ortgdn.graph.builder import weight_named
from ortgdn.graph.fp8 import FP8
from support.fusing import fused, nodes
from support.source_graphs import Source


def decoder(body, outputs="float[b, s, 4] logits"):
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[b, s, 4] inputs_embeds) => ({outputs}, float[b, s, 4] present_x) {{
            present_x = Identity(inputs_embeds)
            x = Abs(inputs_embeds)
            {body}
        }}""")


def sliced(start, end):
    return decoder(
        f"""start = Constant <value_ints = [{start}]> ()
            end = Constant <value_ints = [{end}]> ()
            axis = Constant <value_ints = [1]> ()
            logits = Slice(x, start, end, axis)""",
        "float[b, t, 4] logits",
    )


PLAIN, NAN = decoder("logits = Identity(x)"), decoder("y = Neg(x) logits = Sqrt(y)")


def test_renamed_logits_do_not_agree():
    result = compare(PLAIN, decoder("scores = Neg(x)", "float[b, s, 4] scores"))
    assert (result.passed, result.missing) == (False, ["logits"])


def test_models_do_not_agree_on_logits_that_the_first_lacks():
    first = decoder("hidden = Identity(x)", "float[b, s, 4] hidden")
    both = "float[b, s, 4] hidden, float[b, s, 4] logits"
    assert compare(first, first).passed
    assert not compare(first, decoder("hidden = Identity(x) logits = Neg(x)", both)).passed
    only_states = decoder("present_y = Identity(x)", "float[b, s, 4] present_y")
    assert not compare(only_states, only_states).passed


@pytest.mark.parametrize(
    ("first", "second", "problem"),
    [
        (PLAIN, NAN, "NaN in the second model only"),
        (NAN, PLAIN, "NaN in the first model only"),
        (NAN, NAN, "no finite element in either model"),
        (PLAIN, sliced(0, 2), "shape [1, 7, 4] in the first model, [1, 2, 4] in the second"),
    ],
)
def test_problem_is_named(first, second, problem):
    result = compare(first, second)
    assert (result.passed, result.outputs[0].problem) == (False, problem)


@pytest.mark.parametrize(
    "options",
    [
        {"tolerance": float("nan")},
        {"batch": -1},
        {"tokens": 0},
        {"decode_steps": -1},
        {"device": "tpu"},
        {"library": "all"},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(OrtgdnError, match=f"{next(iter(options))} is .* but must be"):
        compare(PLAIN, decoder("logits = Neg(x)"), **options)


@pytest.mark.parametrize(
    ("array", "message"), [(None, "cannot read"), (["a"], "not numbers"), (1.0, "with 0 axes")]
)
def test_bad_feeds(tmp_path, array, message):
    if array is not None:
        np.savez(tmp_path / "feeds.npz", inputs_embeds=array)
    with pytest.raises(OrtgdnError, match=message):
        compare(PLAIN, PLAIN, feeds=tmp_path / "feeds.npz")


def test_fp8_weights_keep_the_tight_tolerance():
    model, codes = ir.from_proto(PLAIN), ir.tensor(np.zeros((2, 2), FP8.numpy()))
    model.graph.register_initializer(weight_named("codes", codes))
    assert compare(PLAIN, model).tolerance == 1e-4  # the kernels multiply them in float


def test_last_token_against_all_logits():
    for pair in ((PLAIN, sliced(-1, 99)), (sliced(-1, 99), PLAIN)):
        result = compare(*pair)
        assert result.passed
        assert "last token" in result.notes[0]
    assert not compare(PLAIN, sliced(0, 1)).passed


@pytest.mark.parametrize("ops", ["mixer", "contrib"])
@pytest.mark.parametrize("value_size", [16, 24])
def test_native_state_is_understood(tmp_path, ops, value_size):
    source = Source(geometry=Geometry(2, 4, 16, value_size))
    native = fused(source.proto(), ops=ops, native_state=True)[0]
    np.savez(tmp_path / "feed.npz", **source.feed())
    for feeds in (None, tmp_path / "feed.npz"):
        result = compare(source.proto(), native, feeds=feeds)
        assert result.passed, result
        assert result.notes == ["The recurrent states are compared transposed."]
    assert compare(native, source.proto(), library="both").passed
    other = ir.from_proto(native)
    weight = next(value for value in other.graph.initializers.values() if len(value.shape) == 3)
    weight.const_value = ir.tensor(-weight.const_value.numpy())
    assert not compare(source.proto(), other).passed


def toy(length="s", **changed):
    """A decoder that sums its real tokens and adds their positions, with some lines `changed`."""
    lines = {
        "zero": "Constant <value_ints = [0]> ()",
        "one": "Constant <value_ints = [1]> ()",
        "two": "Constant <value_ints = [2]> ()",
        "end": "Constant <value_ints = [9999]> ()",
        "axis": "Constant <value_int = 1> ()",
        "count": "Shape <start = 1, end = 2> (inputs_embeds)",
        "start": "Neg(count)",
        "new": "Slice(attention_mask, start, end, one)",
        "column": "Unsqueeze(new, two)",
        "real": "Cast <to = 1> (column)",
        "x": "Mul(inputs_embeds, real)",
        "sums": "CumSum(x, axis)",
        "past": "Identity(past_sum)",
        "mixed": "Add(sums, past)",
        "total": "ReduceSum(x, one)",
        "present_sum": "Add(total, past)",
        "height": "Gather(position_ids, axis)",
        "places": "Unsqueeze(height, two)",
        "angles": "Cast <to = 1> (places)",
        "turned": "Sin(angles)",
        "logits": "Add(mixed, turned)",
    }
    body = "\n".join(f"{name} = {line}" for name, line in (lines | changed).items())
    model = ir.from_onnx_text(f"""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[b, {length}, 4] inputs_embeds, int64[b, t] attention_mask,
           int64[3, b, {length}] position_ids, float[b, 1, 4] past_sum)
        => (float[b, {length}, 4] logits, float[b, 1, 4] present_sum) {{ {body} }}""")
    model.graph.sort()
    return model


HIDDEN_FAULTS = {
    "scattered positions": {
        "width": "Constant <value_int = 2> ()",
        "height": "Gather(position_ids, width)",
    },
    "padding": {"x": "Identity(inputs_embeds)"},
    "several rows": {"past": "ReduceMean <axes = [0]> (past_sum)"},
    "a prompt in pieces": {
        "decodes": "Equal(count, one)",
        "kept": "Cast <to = 1> (decodes)",
        "past": "Mul(past_sum, kept)",
    },
}


@pytest.mark.parametrize("trial", HIDDEN_FAULTS)
def test_a_fault_that_one_plain_prompt_hides(trial):
    result = compare(toy(), toy(**HIDDEN_FAULTS[trial]))
    assert (result.passed, result.outputs[0].trial) == (False, trial)


def test_a_fault_in_reading_a_past_that_no_step_fills():
    result = compare(toy(7), toy(7, past="Neg(past_sum)"), decode_steps=0)
    assert (result.passed, result.outputs[0].trial) == (False, "states that are not empty")


def test_what_lies_in_the_padding_does_not_count():
    leaky = {"kept": "Add(mixed, turned)", "rest": "Sub(inputs_embeds, x)"}
    result = compare(toy(**leaky, logits="Add(kept, rest)"), toy(**leaky, logits="Sub(kept, rest)"))
    assert (result.passed, result.notes) == (True, [])


def test_a_trial_that_a_model_cannot_run():
    one_row = toy(size="Constant <value_ints = [1, 1, 4]> ()", past="Reshape(past_sum, size)")
    result = compare(one_row, toy())
    assert result.passed
    assert "does not run with several rows" in result.notes[0]
    with pytest.raises(OrtgdnError, match=r"with several rows, .* does not run"):
        compare(toy(), one_row)


@pytest.mark.parametrize("change", ["mrope_layout", "mrope_section"])
def test_wrong_position_axes_in_a_real_export(test_data, change):
    folder = test_data / "exports/genai018_cpu_fp32"
    model = ir.load(folder / "model.onnx")
    for node in nodes(model, "MRotaryEmbedding"):
        value = node.attributes[change].value
        wrong = 1 - value if change == "mrope_layout" else [sum(value), 0, 0]
        node.attributes.add(ir.convenience.convert_attribute(change, wrong))
    result = compare(folder, model)
    failures = [output for output in result.outputs if output.fails(result.tolerance)]
    assert (failures[0].name, failures[0].trial) == ("logits", "scattered positions")
