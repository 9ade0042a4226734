"""Running an exported decoder as a user would, in a bare `InferenceSession`."""

import dataclasses

import numpy as np

from ortgdn.plain.decoder import PlainDecoder
from ortgdn.plain.values import to_array, to_value


class BareDecoder(PlainDecoder):
    """A folder's model. It keeps the last call's outputs."""

    def __init__(self, folder, device="cpu", *, library=True):
        super().__init__(folder / "model.onnx", device, library=library)

    def reset(self, batch=1, cache=0):
        """The attention cache grows, unless `cache` gives it a size."""
        super().reset(batch)
        self._cache = cache
        return self

    def _sizes(self, length, given):
        return dataclasses.replace(super()._sizes(length, given), cache=self._cache)

    def __call__(self, ids, new_mask=None, *, whole_mask=None):
        given = self.token_inputs(ids, new_mask)
        if whole_mask is not None:
            given["attention_mask"] = whole_mask
        self.outputs = self.run(0, given)
        return self.output("logits")

    def output(self, name):
        return self.outputs[name].astype(np.float32)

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


def run(session, feed):
    """`session.run` for every output, which also takes bfloat16."""
    inputs = {name: to_value(array) for name, array in feed.items()}
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(to_array, session.run_with_ort_values(names, inputs)), strict=True))
