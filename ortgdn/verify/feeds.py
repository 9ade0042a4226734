"""Inputs for a decoder whose conventions must be guessed from its interface."""

import re
import zipfile
from collections.abc import Container, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ortgdn.errors import OrtgdnError
from ortgdn.graph.flow import static_dims
from ortgdn.reference.elementwise import Array

Feed = dict[str, Array]

HEAD_SIZES = (256, 128, 64, 32)
"""What to try for an attention cache whose head size the model leaves open."""
_VOCABULARY = 100
_CONV_WIDTH = 4
_STEP_KEY = re.compile(r"step(\d+)/(in|out|hf)/(.+)")
_TENSE = re.compile(r"^(past_key_values|past|present|input|output)(?=[._])")


def read_feeds(file: Path) -> list[Feed]:
    """The steps in an `.npz` file, whose keys are `step<i>/in/<input>`, or names for one step."""
    steps: dict[int, Feed] = {}
    try:
        with np.load(file, allow_pickle=False) as archive:
            for key in archive:
                match = _STEP_KEY.fullmatch(key)
                step, side, name = match.groups() if match else ("0", "in", key)
                if side == "in":
                    steps.setdefault(int(step), {})[name] = archive[key]
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise OrtgdnError(f"{file} is not an .npz file: write it with numpy.savez") from error
    if not steps:
        raise OrtgdnError(f"{file} holds no inputs: name its arrays step<i>/in/<input>")
    return [steps[step] for step in sorted(steps)]


class Driver:
    """Makes each step's feed for one model, and carries its present states into the next."""

    def __init__(self, graph: ir.Graph, batch: int, head_size: int) -> None:
        self._inputs = {v.name or "": v for v in graph.inputs if not v.is_initializer()}
        presents = {_TENSE.sub("", value.name or ""): value.name or "" for value in graph.outputs}
        self.present_of = {
            name: presents[_TENSE.sub("", name)]
            for name in self._inputs
            if _TENSE.match(name) and _TENSE.sub("", name) in presents
        }
        tokens = self._inputs.get("input_ids") or self._inputs.get("inputs_embeds")
        static = [dim if isinstance(dim, int) else None for dim in self._dims(tokens)]
        self._batch, self._static_length = static[0] or batch, static[1]
        self._head_size = head_size
        self._states: Feed = {}
        self._seen = 0

    @staticmethod
    def _dims(tokens: ir.Value | None) -> list[int | str | None]:
        return [*((tokens and static_dims(tokens)) or []), None, None]

    @property
    def has_state(self) -> bool:
        """Whether there is a past to decode from, beyond a count of tokens."""
        return any(self._inputs[name].shape for name in self.present_of)

    def pasts_of(self, presents: Container[str]) -> list[str]:
        return [past for past, present in self.present_of.items() if present in presents]

    def feed(self, step: int, length: int, given: Mapping[str, Array]) -> Feed:
        """`given`, the carried states, and made-up values for the other inputs."""
        batch, length = self._batch, self._static_length or length
        for name in given.keys() & {"input_ids", "inputs_embeds"}:
            batch, length = (*given[name].shape, 1)[:2]
        feed = {}
        for name, value in self._inputs.items():
            array = given.get(name, self._states.get(name))
            if array is None:
                array = self._make(value, np.random.default_rng(step), batch, length)
            assert value.dtype is not None
            feed[name] = np.asarray(array, value.dtype.numpy(), order="C")
        self._seen += length
        return feed

    def carry(self, outputs: Mapping[str, Array]) -> None:
        """Keep the present states, except those that have outgrown a static past."""
        for name, present in self.present_of.items():
            sizes = zip(static_dims(self._inputs[name]) or [], outputs[present].shape, strict=False)
            if all(dim == size for dim, size in sizes if isinstance(dim, int)):
                self._states[name] = outputs[present]
            else:
                self._seen = 0

    def _make(self, value: ir.Value, random: np.random.Generator, batch: int, length: int) -> Array:
        name, dims = value.name or "", static_dims(value)
        if dims is None or (name == "input_ids" and len(dims) != 2):
            raise OrtgdnError(f"cannot make up the input {name}: give it with --feeds")

        def shape(*open_sizes: int) -> list[int]:
            sizes = zip(dims, (*open_sizes, *[1] * len(dims)), strict=False)
            return [dim if isinstance(dim, int) else size for dim, size in sizes]

        if name == "input_ids":
            return random.integers(_VOCABULARY, size=shape(batch, length))
        if name == "attention_mask":
            return np.ones(shape(batch, self._seen + length))
        if name == "position_ids":
            sizes = shape(3, batch, length) if len(dims) == 3 else shape(batch, length)
            return np.broadcast_to(self._seen + np.arange(sizes[-1]), sizes)
        if name in self.present_of:
            if len(dims) == 4 and re.search(r"(key|value)s?$", name):
                return np.zeros(shape(batch, 1, 0, self._head_size))
            return np.zeros(shape(batch, 1, _CONV_WIDTH))
        if value.dtype is not None and value.dtype.is_floating_point():
            return np.random.default_rng([*name.encode(), self._seen]).standard_normal(
                shape(batch, length)
            )
        return np.zeros(shape(batch))
