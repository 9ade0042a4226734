"""However a model was edited around its products, fusing them keeps its results.

`ORTGDN_MUTANTS=500 pytest tests/fusions/test_product_edits.py` runs more edits.
"""

import os

import onnx
import onnx_ir as ir
import pytest

from ortgdn.verify.feeds import read_feeds
from support.fusing import assert_close, outputs
from support.op_products import DENSE, INT4
from support.op_runner import REFUSAL, needs_stock_ops
from support.product_edits import Editor
from support.product_graphs import Source
from support.product_passes import run_passes

COUNT = int(os.environ.get("ORTGDN_MUTANTS", "30"))
pytestmark = [needs_stock_ops, pytest.mark.timeout(600 + 3 * COUNT)]


def check_edits(original, feed, count):
    valid = 0
    for seed in range(count):
        editor = Editor(model := ir.from_proto(original), seed)
        try:
            expected = outputs(ir.to_proto(model), feed)
        except REFUSAL:  # such as an adapter between tensors of different ranks
            continue
        valid += 1
        print(seed, editor.names)
        assert run_passes(model)[0]
        for library in (False, True):
            assert_close(outputs(ir.to_proto(model), feed, library=library), expected, 1e-3)
    assert valid >= count / 2


@pytest.mark.parametrize("form", [DENSE, INT4], ids=str)
def test_edits_of_a_generated_model(form):
    s = Source()
    x, stream = s.skip_norm(s.x, s.feed_forward(s.norm(s.x), form=form))
    x, stream = s.skip_norm(stream, s.with_shared(s.routed(x, form), x, gated_add=True))
    stream = s.op("Add", stream, s.feed_forward(x, "split"))
    check_edits(s.model(s.linear(s.norm(stream, "divide"), 10)), s.feed(), COUNT)


@pytest.mark.parametrize("name", ["genai018_cpu_fp32", "mobius_default", "legacy_q35_decode"])
def test_edits_of_real_exports(test_data, name):
    folder = test_data / "exports" / name
    check_edits(onnx.load(folder / "model.onnx"), read_feeds(folder / "case.npz")[0], COUNT // 10)
