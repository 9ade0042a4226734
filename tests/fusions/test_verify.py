"""What `compare` takes for agreement."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ortgdn.fusions.layer import Geometry
from ortgdn.verify import compare
from support.fusing import fused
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
