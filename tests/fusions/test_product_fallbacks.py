"""The stock ops that stand in for Projection and Experts nodes."""

import numpy as np
import onnx_ir as ir
import pytest

from ortgdn.passes import StockProductsPass
from support.fusing import assert_close, assert_same_results, outputs
from support.op_case import TOLERANCE
from support.op_products import DENSE, INT4
from support.op_runner import needs_stock_ops
from support.product_graphs import FLOAT, FLOAT16, Source
from support.product_passes import BLOCK, RENORMALISE, check, run_passes, steps

pytestmark = needs_stock_ops


def moe_block():
    """A graph whose nodes leave out inputs at every place where they can."""
    s = Source()
    x = s.op("Add", s.x, s.feed_forward(s.norm(s.x, "divide")))
    x = s.with_shared(s.routed(x, INT4, **RENORMALISE), x)
    model, _ = check(s, s.linear(x, 8), s.linear(x, 8, form=INT4), s.linear(x, 4))
    return model, s.feed()


def test_the_fallbacks_survive_onnxslim():
    onnxslim = pytest.importorskip("onnxslim")
    model, feed = moe_block()
    proto = ir.to_proto(model)
    assert_same_results(onnxslim.slim(ir.to_proto(model)), proto, feed)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", FLOAT16),
        pytest.param("cuda", FLOAT16, marks=pytest.mark.gpu),
        pytest.param("cuda", ir.DataType.BFLOAT16, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("form", [DENSE, INT4], ids=str)
def test_half_precision_fallbacks_agree_with_the_kernels(device, dtype, form):
    s = Source(dtype)
    s.x.dtype = FLOAT  # which NumPy can feed
    x = s.cast(s.x, FLOAT, dtype)
    x = s.op("Add", x, s.feed_forward(s.norm(x), "split", form=form))
    normalised = s.norm(x)
    # Every expert is active, so that rounding cannot send a token to other ones.
    routed = s.routed(normalised, form, k=4, **({"weights_prepacked": 0} if form.bits else {}))
    y = s.cast(s.op("Add", x, s.with_shared(routed, normalised, form=form)), dtype, FLOAT)
    y.dtype = FLOAT
    run_passes(model := ir.from_proto(s.model(y)), device="cuda")  # which need not normalise
    assert steps(model)[1:-1] == ["Projection(norm 1 swiglu)", BLOCK[1], "Experts(norm 7 add)"]
    feed = {"x": s.feed()["x"].astype(np.float32)}
    stock, ours = (outputs(ir.to_proto(model), feed, device, library) for library in (False, True))
    assert_close(stock, ours, 2 * TOLERANCE[dtype.numpy()])


def test_writing_the_nodes_out_as_stock_ops():
    model, feed = moe_block()
    proto = ir.to_proto(model)
    assert StockProductsPass()(model).modified
    assert not model.functions
    assert all(node.domain != "ai.ortgdn" and node.op_type != "Dropout" for node in model.graph)
    assert_same_results(ir.to_proto(model), proto, feed)
