"""A decoder's conventions, as far as the names and shapes of its inputs and outputs tell them."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.graph.dims import static_dims
from ortgdn.plain.values import Feed

TOKEN_INPUTS = ("input_ids", "inputs_embeds")
_VOCABULARY = 100
_CONV_WIDTH = 4
_TENSE = re.compile(r"^(past_key_values|past|present|input|output)(?=[._])")


@dataclass(frozen=True)
class StepSizes:
    """The sizes of a step, for the axes that the graph leaves open."""

    batch: int
    length: int
    past: int = 0
    head_size: int = 0
    cache: int = 0
    """The positions of an attention cache before the first step."""


@dataclass
class Interface:
    graph: ir.Graph
    inputs: dict[str, ir.Value] = field(init=False)
    present_of: dict[str, str] = field(init=False)
    """For each input that is a state, the output that it is fed from."""

    def __post_init__(self) -> None:
        self.inputs = {v.name or "": v for v in self.graph.inputs if not v.is_initializer()}
        presents = {_TENSE.sub("", v.name or ""): v.name or "" for v in self.graph.outputs}
        self.present_of = {
            name: presents[_TENSE.sub("", name)]
            for name in self.inputs
            if _TENSE.match(name) and _TENSE.sub("", name) in presents
        }

    def dims(self, name: str) -> list[int | str | None]:
        """Empty if there is no such input, or it has no declared shape."""
        return (static_dims(self.inputs[name]) if name in self.inputs else None) or []

    def _fixed(self, axis: int) -> int | None:
        sizes = (dim for name in TOKEN_INPUTS for dim in self.dims(name)[axis : axis + 1])
        return next((dim for dim in sizes if isinstance(dim, int)), None)

    @property
    def fixed_batch(self) -> int | None:
        return self._fixed(0)

    @property
    def fixed_length(self) -> int | None:
        """The tokens of every step, if the graph's shapes are static."""
        return self._fixed(1)

    @property
    def has_state(self) -> bool:
        """Whether there is a past to decode from, beyond a count of tokens."""
        return any(map(self.dims, self.present_of))

    @property
    def has_open_head_size(self) -> bool:
        caches = filter(self._is_cache, self.present_of)
        return any(not isinstance(self.dims(name)[3], int) for name in caches)

    def pasts_of(self, presents: Container[str]) -> list[str]:
        return [past for past, present in self.present_of.items() if present in presents]

    def feed(
        self, sizes: StepSizes, given: Mapping[str, Array], *, without: Container[str] = ()
    ) -> Feed:
        """What is `given`, and made-up values for the other inputs. Made-up states are empty."""
        feed = {}
        for name, value in self.inputs.items():
            if name in given or name not in without:
                array = given[name] if name in given else self._make(name, sizes)
                assert value.dtype is not None
                feed[name] = np.asarray(array, value.dtype.numpy(), order="C")
        return feed

    def _is_cache(self, name: str) -> bool:
        return len(self.dims(name)) == 4 and bool(re.search(r"(key|value)s?$", name))

    def _make(self, name: str, step: StepSizes) -> Array:
        value, dims = self.inputs[name], self.dims(name)
        if value.shape is None or (name == "input_ids" and len(dims) != 2):
            raise OrtgdnError(f"cannot make up the input {name}: give it with --feeds")

        def shape(*open_sizes: int) -> list[int]:
            sizes = zip(dims, (*open_sizes, *[1] * len(dims)), strict=False)
            return [dim if isinstance(dim, int) else size for dim, size in sizes]

        batch, length = step.batch, step.length
        random = np.random.default_rng([*name.encode(), step.past])
        if name == "input_ids":
            return random.integers(_VOCABULARY, size=shape(batch, length))
        if name == "attention_mask":
            return np.ones(shape(batch, step.past + length))
        if name == "position_ids":
            sizes = shape(3, batch, length) if len(dims) == 3 else shape(batch, length)
            return np.broadcast_to(step.past + np.arange(sizes[-1]), sizes)
        if name in self.present_of:
            if self._is_cache(name):
                return np.zeros(shape(batch, 1, step.cache, step.head_size))
            return np.zeros(shape(batch, 1, _CONV_WIDTH))
        if value.dtype is not None and value.dtype.is_floating_point():
            return random.standard_normal(shape(batch, length))
        return np.zeros(shape(batch))
