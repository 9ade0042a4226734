"""Running an exported decoder as a user would, in a bare `InferenceSession`."""

import ctypes
import importlib.util
import re

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from ortgdn.runtime import create_session

needs_genai = pytest.mark.skipif(
    importlib.util.find_spec("onnxruntime_genai") is None,
    reason="needs `pip install --no-deps onnxruntime-genai`",
)
_TYPES = {"float": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


class BareDecoder:
    """Feeds each call's states to the next. The KV cache grows, unless `reset` gives it a size."""

    def __init__(self, folder, device="cpu", *, library=True):
        self.session = create_session(str(folder / "model.onnx"), device, library=library)
        self.reset()

    def reset(self, batch=1, cache=0):
        self.mask = np.zeros((batch, 0), np.int64)
        self.states = {
            value.name: _ort_value(
                np.zeros(
                    [batch, *(d if isinstance(d, int) else cache for d in value.shape[1:])],
                    _TYPES[value.type[7:-1]],
                )
            )
            for value in self.session.get_inputs()
            if value.name.startswith("past")
        }
        return self

    def __call__(self, ids, new_mask=None, *, whole_mask=None):
        ids = np.asarray(ids, np.int64)
        new_mask = np.ones_like(ids) if new_mask is None else np.asarray(new_mask, np.int64)
        self.mask = np.concatenate([self.mask, new_mask], axis=1)
        feeds = {
            "input_ids": ids,
            "attention_mask": self.mask if whole_mask is None else whole_mask,
        }
        feeds = {name: _ort_value(array) for name, array in feeds.items()} | self.states
        names = [value.name for value in self.session.get_outputs()]
        self.outputs = dict(zip(names, self.session.run_with_ort_values(names, feeds), strict=True))
        self.states = {
            name: self.outputs[re.sub("^past(_key_values)?", "present", name)]
            for name in self.states
        }
        return self.output("logits")

    def output(self, name):
        value = self.outputs[name]
        assert value.device_name() == "cpu"
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        dtype = ir.DataType(value.element_type()).numpy()
        return np.frombuffer(data, dtype).reshape(value.shape()).astype(np.float32)

    def in_pieces(self, ids, sizes):
        """The logits of `ids`, fed afresh in pieces of these sizes and then the rest."""
        self.reset(len(ids))
        pieces = np.split(np.asarray(ids), np.cumsum(sizes, dtype=int), axis=1)
        return np.concatenate([self(piece) for piece in pieces if piece.size], axis=1)

    def greedy(self, prompt, count):
        self.reset()
        tokens = [int(self([prompt])[0, -1].argmax())]
        while len(tokens) < count:
            tokens.append(int(self([tokens[-1:]])[0, -1].argmax()))
        return tokens


def _ort_value(array):
    if array.dtype == ml_dtypes.bfloat16:
        bits = np.ascontiguousarray(array).view(np.uint16)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(ir.DataType.BFLOAT16))
    return ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array))
