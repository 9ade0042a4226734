"""What is derived from schemas/: the ONNX definitions and the reference page."""

import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from ortgdn import reference, schemas
from ortgdn.schemas import manual, onnx_defs
from support.op_attention import attention_case
from support.op_case import BF16, F16, F32
from support.op_indexers import indexer_case
from support.op_inputs import (
    commit_case,
    conv_case,
    delta_case,
    logged_case,
    mixer_case,
    norm_case,
    qwen_case,
    varlen_case,
)
from support.op_ngrams import embedding_case, history_commit_case, ngram_mixer_case
from support.op_products import DENSE, INT4, Form, experts_case, projection_case, stream_mix_case
from support.op_runner import needs_stock_ops
from support.op_sampling import sample_case

ROOT = Path(__file__).parents[2]
CAPTURE = {"state_update_capacity": 3}
CASES = [
    conv_case(F32, (2, 5), dilation=2, state_window=3).without_inputs("bias", "past_state"),
    conv_case(F16, (2, 5), (3, 4), channels_last=1),
    conv_case(BF16, (2, 5), input_width=50, input_channels=40, channels_last=1, **CAPTURE),
    conv_case(F32, (2, 5), channels_last=1, state_length=4, state_channels_last=0),
    varlen_case(F16, [3, 2], **CAPTURE),
    norm_case(BF16, (2, 48), 24),
    qwen_case(F16, (2, 5), **CAPTURE).without_outputs("final_state"),
    delta_case(F16, [3, 2], per_key=True, **CAPTURE).without_inputs("initial_state"),
    delta_case(F32, (2, 5), update_rule="linear").without_inputs("initial_state"),
    mixer_case(BF16, [3, 2], state_dtype=F16, slots=[4, 0], pool_rows=5, **CAPTURE),
    mixer_case(F16, (2, 5), state_layout="kv").without_inputs("past_conv", "past_recurrent"),
    logged_case(F16, [(2, 3), (0, 9)]),
    commit_case(BF16, [1, 2]),
    embedding_case([3, 2], (2, F16), **CAPTURE),
    ngram_mixer_case(BF16, (2, 5), **CAPTURE),
    history_commit_case(F16, [1, 2]),
    attention_case(F32, [(3, 2)], cache=F16),
    indexer_case(F16, [(3, 2)]),
    sample_case(np.zeros((2, 9), BF16), [{}, {}], drafts=[1, -1], first_rows=[0]),
    projection_case(F32, (2, 3), 64, [8, 4], [INT4, Form(dtype=BF16)], norm=True),
    projection_case(F16, 3, 64, 8, DENSE, activation="swiglu"),
    projection_case(F16, 3, 64, [8, 8], INT4, activation="swiglu"),
    experts_case(BF16, (2, 3), form=INT4),
    stream_mix_case(F16, (2, 3), form=INT4),
]


@pytest.fixture(autouse=True)
def _registered():
    onnx_defs.register()


def inferred(case, shapes):
    """The type and shape of each output, when the inputs declare these shapes."""
    model = case.model()
    for value in model.graph.input:
        element = value.type.tensor_type.elem_type
        value.type.CopyFrom(helper.make_tensor_type_proto(element, shapes.get(value.name)))
    del model.graph.output[:]
    model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    return {value.name: value.type for value in model.graph.value_info if value.name}


def types(case, shapes):
    return {
        name: helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(dtype), shapes.get(name)
        )
        for name, dtype in case.output_types.items()
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_inference_gives_the_references_shapes(case):
    assert inferred(case, {n: x.shape for n, x in case.inputs.items()}) == types(case, case.shapes)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_inference_gives_types_without_shapes(case):
    assert inferred(case, {}) == types(case, {})


def test_inference_keeps_symbols():
    case = mixer_case(F32, (2, 5)).without_outputs("conv_update", "recurrent_update")
    case = case.without_inputs("past_conv", "past_recurrent")
    shapes = {"projection": ["B", "S", 368], "conv_weight": [208, 1, 4]}
    expected = {
        "output": ["B", "S", 144],
        "present_conv": ["B", 208, 3],
        "present_recurrent": ["B", 6, 24, 16],
    }
    assert inferred(case, shapes) == types(case, expected)


def test_inference_gives_types_without_a_required_attribute():
    case = mixer_case(F32, (2, 5))
    shapes = {name: x.shape for name, x in case.inputs.items()}
    assert inferred(case.with_attributes(num_value_heads=None), shapes) == types(case, {})


def test_the_checker_knows_the_attributes():
    model = mixer_case(F32, (1, 1)).with_attributes(num_key_heads=None).model()
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = model.ir_version, {schemas.DOMAIN: 1}
    with pytest.raises(onnx.checker.ValidationError, match="num_key_heads"):
        onnx.checker.check_node(model.graph.node[0], context)


def test_a_process_that_registered_exits_cleanly():
    code = "from ortgdn.schemas import onnx_defs; onnx_defs.register(); import onnx.reference"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0


@pytest.mark.parametrize("op", schemas.ops().values(), ids=lambda op: op.name)
def test_references_take_the_schemas_names_and_defaults(op):
    parameters = inspect.signature(reference.FUNCTIONS[op.name]).parameters.values()
    keywords = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
    named = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    takes_the_rest = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    assert named == [i.name for i in op.inputs][: len(named) if takes_the_rest else None]
    assert keywords == {
        a.name: inspect.Parameter.empty if a.default is None else a.default for a in op.attributes
    }


@needs_stock_ops
@pytest.mark.parametrize(
    "op",
    [op for op in schemas.ops().values() if op.domain != schemas.DOMAIN],
    ids=lambda op: op.name,
)
def test_contrib_schemas_are_onnx_runtimes(op):
    (stock,) = (s for s in get_all_operator_schema() if (s.domain, s.name) == (op.domain, op.name))

    def interface(schema):
        allowed = {t.type_param_str: set(t.allowed_type_strs) for t in schema.type_constraints}
        allowed["tensor(int64)"] = {"tensor(int64)"}
        ports = [*schema.inputs, *schema.outputs]
        return [
            (p.name, p.option.name, allowed[getattr(p, "typeStr", None) or p.type_str])
            for p in ports
        ]

    # An op that is only for the CPU displaces no kernel, so it may do less.
    for ours, theirs in zip(interface(onnx_defs.op_schema(op)), interface(stock), strict=True):
        assert ours == theirs or (op.cpu_only and ours[:2] == theirs[:2] and ours[2] < theirs[2])
    for attribute in op.attributes:
        default = onnx.AttributeProto.FromString(stock.attributes[attribute.name]._default_value)
        if default.type or not op.cpu_only:
            ours = helper.make_attribute(attribute.name, attribute.default)
            assert helper.get_attribute_value(ours) == helper.get_attribute_value(default)
    missing = stock.attributes.keys() - {attribute.name for attribute in op.attributes}
    assert missing <= {"index_topk", "head_weight_scale"}  # of a policy that is refused


def test_the_reference_page_is_current():
    assert (ROOT / "docs/ops.md").read_text(encoding="utf-8") == manual.page(), manual.__doc__
