"""Registering the library with a session."""

import numpy as np
import onnx.parser
import onnxruntime as ort
import pytest

import ortgdn
from support.op_case import F32
from support.op_inputs import mixer_case
from support.op_runner import Runner


def test_registering_twice_is_harmless():
    options = ortgdn.register(ortgdn.register(ort.SessionOptions(), "cpu"), "cpu")
    case = mixer_case(F32, (1, 3))
    model = case.model().SerializeToString()
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    case.assert_matches(dict(zip(case.expected, session.run(None, case.inputs), strict=True)))


def test_the_optimiser_s_own_contrib_ops_work_in_a_model_that_imports_their_opset():
    """Without the import, the runtime assumes the library's version of the domain, 1000, and
    finds no stock op in it."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>'
        "g (float[3] x) => (float[3] y) { s = Sigmoid(x) y = Mul(x, s) }"
    )
    x = np.float32([-1, 0, 2])
    (y,) = Runner("cpu").new_session(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(y, x / (1 + np.exp(-x)), rtol=1e-5)


def test_too_old_a_runtime_is_refused(monkeypatch):
    monkeypatch.setattr(ort, "__version__", "1.21.1")
    with pytest.raises(ortgdn.OrtgdnError, match=r"1\.21\.1 is too old.*: install 1\.22"):
        ortgdn.register(ort.SessionOptions())
