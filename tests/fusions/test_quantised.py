"""Models that went through ONNX Runtime's quantisers before they were fused."""

import onnx
import pytest
from onnxruntime import quantization

from support.fusing import assert_same_results, fused, statuses
from support.source_graphs import Source

SOURCE = Source("step", tokens=("batch", 1), layers=2)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = [SOURCE.feed(batch=8)]

    def get_next(self):
        return self.feeds.pop() if self.feeds else None


def quantised(folder, kind, op_types):
    paths = folder / "float.onnx", folder / "quantised.onnx"
    onnx.save(SOURCE.proto(), paths[0])
    if kind == "dynamic":
        quantization.quantize_dynamic(*paths, op_types_to_quantize=op_types)
    else:
        form = quantization.QuantFormat[kind]
        quantization.quantize_static(
            *paths, Calibration(), quant_format=form, op_types_to_quantize=op_types
        )
    return onnx.load(paths[1])


@pytest.mark.parametrize("kind", ["dynamic", "QDQ", "QOperator"])
def test_quantised_projections_stay_around_the_mixer(tmp_path, kind):
    source = quantised(tmp_path, kind, ["MatMul"])
    result, report = fused(source)
    assert statuses(report) == ["fused"] * 2, report
    assert_same_results(result, source, SOURCE.feed(), 1e-3)
    assert fused(result)[0] == result


@pytest.mark.parametrize("kind", ["dynamic", "QDQ", "QOperator"])
def test_quantised_conv_is_declined(tmp_path, kind):
    _, report = fused(quantised(tmp_path, kind, ["MatMul", "Conv"]))
    assert ["the conv itself is quantised" in layer.reason for layer in report.layers] == [True] * 2


def test_quantised_value_inside_is_declined(tmp_path):
    _, report = fused(quantised(tmp_path, "QDQ", ["MatMul", "Sigmoid"]))
    assert "quantised" in report.layers[0].reason
