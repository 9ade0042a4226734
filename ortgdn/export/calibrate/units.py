"""The graph's quantised nodes, computed here in float so that their weights can be swapped."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.export.calibrate.candidates import Candidates, Seen, round_all
from ortgdn.export.calibrate.products import Multiply, gram_of, softmax
from ortgdn.export.graph import Graph
from ortgdn.export.matrix import LazyMatrix

_FEWEST_TOKENS = 32
"""That an expert must have seen."""
_CODES = {"MatMulNBits": (1,), "QMoE": (2, 5), "GatherBlockQuantized": (0,)}
"""The inputs that hold a node's matrices."""


@dataclass(eq=False)
class Unit(abc.ABC):
    """Matrices that get one scheme, since one fused node computes them."""

    inputs: Sequence[ir.Value]
    nodes: list[ir.Node] = field(default_factory=list)
    requests: list[str] = field(default_factory=list)
    """The names under which the recipe knows them."""
    matrices: dict[str, LazyMatrix] = field(default_factory=dict)

    @property
    def share_read(self) -> float:
        """Of the weights, by one token."""
        return 1

    @abc.abstractmethod
    def apply(
        self, inputs: Sequence[Array], weights: Sequence[LazyMatrix], multiply: Multiply
    ) -> list[Array]:
        """Each node's result. All arrays have a row for each token."""


class Embedding(Unit):
    def apply(
        self, inputs: Sequence[Array], weights: Sequence[LazyMatrix], multiply: Multiply
    ) -> list[Array]:
        return [weights[0].read(inputs[0].ravel(), np.float32)]


class Products(Unit):
    """The dense matrices that read one value."""

    def apply(
        self, inputs: Sequence[Array], weights: Sequence[LazyMatrix], multiply: Multiply
    ) -> list[Array]:
        return [multiply(inputs[0], matrix.whole()) for matrix in weights]

    def round(
        self, into: Sequence[Candidates], inputs: Sequence[Array], fitted: int, multiply: Multiply
    ) -> None:
        """Learn from the first `fitted` tokens, and check on the others."""
        x, held = np.split(inputs[0], [fitted])
        round_all(into, Seen(gram_of(x, multiply), fitted, held))


class Mixture(Unit):
    """A layer's routed experts. Their inputs are the tokens and the router's logits."""

    @property
    def share_read(self) -> float:
        return self._active / self._count

    @property
    def _active(self) -> int:
        return self.nodes[0].attributes.get_int("k", 1)

    @property
    def _count(self) -> int:
        codes = self.nodes[0].inputs[2]
        assert codes is not None and codes.shape is not None  # noqa: PT018
        return codes.shape.numpy()[0]

    def apply(
        self, inputs: Sequence[Array], weights: Sequence[LazyMatrix], multiply: Multiply
    ) -> list[Array]:
        (x, logits), (gate_up, down) = inputs, weights
        mixed = np.zeros_like(x)
        for expert, (tokens, shares) in enumerate(self._routes(logits)):
            if len(tokens):
                inner = _swiglu(multiply(x[tokens], self._read(gate_up, expert)))
                mixed[tokens] += shares * multiply(inner, self._read(down, expert))
        return [mixed]

    def round(
        self, into: Sequence[Candidates], inputs: Sequence[Array], fitted: int, multiply: Multiply
    ) -> None:
        """As for `Products`. A token counts by its share, and a core takes an expert."""
        (x, logits), (gate_up, down) = inputs, into
        routes = list(self._routes(logits))
        # An expert may see fewer tokens than it has inputs. The layer's fill in, at half weight.
        borrowed = x.shape[1]
        common = gram_of(x[:fitted], multiply) * np.float32(borrowed / 2 / fitted)

        def round_one(indices: Array) -> None:
            tokens, shares = routes[expert := int(indices[0])]
            count = int(np.searchsorted(tokens, fitted))
            inner = _swiglu(x[tokens] @ self._read(gate_up.matrix, expert).T)
            for candidates, values in ((gate_up, x[tokens]), (down, inner)):
                own, held = np.split(values * shares, [count])
                seen = Seen(None, count, held)
                if count >= _FEWEST_TOKENS and candidates is gate_up:
                    gram = own.T @ own + np.square(shares[:count]).mean() * common
                    seen = Seen(gram, min(count + borrowed, fitted), held)
                elif count >= _FEWEST_TOKENS:
                    seen = Seen(own.T @ own, count, held)
                round_all([candidates], seen, self._rows(candidates.matrix, expert))

        experts = gate_up.matrix.take(np.arange(self._count))  # one index for each
        list(experts.pieces(round_one, 1))

    def _routes(self, logits: Array) -> Iterator[tuple[Array, Array]]:
        """Each expert's tokens in order, and its share `[tokens, 1]` in them."""
        chosen = np.argsort(-logits, kind="stable")[:, : self._active]
        # On the CPU the node always normalises, and a model that does not corrects that after it.
        shares = softmax(np.take_along_axis(logits, chosen, 1))
        for expert in range(self._count):
            tokens, ranks = np.nonzero(chosen == expert)
            yield tokens, shares[tokens, ranks, None]

    def _rows(self, matrix: LazyMatrix, expert: int) -> range:
        size = matrix.rows // self._count
        return range(expert * size, (expert + 1) * size)

    def _read(self, matrix: LazyMatrix, expert: int) -> Array:
        return matrix.read(np.asarray(self._rows(matrix, expert)), np.float32)


def find_units(graph: Graph) -> list[Unit]:
    """In the order in which they run. The stream gates are none.

    A node with a release's own integers gives an empty one, which only cuts the graph there.
    """
    units: dict[object, Unit] = {}
    for node in graph.model.graph:
        codes = [node.inputs[index] for index in _CODES.get(node.op_type, ())]
        names = [(value.name or "").removesuffix(".codes") for value in codes if value]
        if not names:
            continue
        first, second = node.inputs[:2]
        assert first is not None and second is not None  # noqa: PT018
        request = names[0].rpartition(".")[0] if node.op_type == "QMoE" else names[0]
        if names[0] not in graph.originals:
            units[node] = Products([first])
        if names[0] not in graph.originals or not graph.recipe.role(request):
            continue
        if node.op_type == "MatMulNBits":
            key = first, tuple(graph.recipe.choices(request)), graph.recipe.current(request)
            unit = units.setdefault(key, Products([first]))
        else:
            is_mixture = node.op_type == "QMoE"
            unit = units[node] = Mixture([first, second]) if is_mixture else Embedding([second])
        unit.nodes.append(node)
        unit.requests.append(request)
        unit.matrices |= {name: graph.originals[name] for name in names}
    return list(units.values())


def _swiglu(both: Array) -> Array:
    """Gates and their values alternate."""
    halves = both[:, 0::2] / 2
    result: Array = halves * (1 + np.tanh(halves)) * both[:, 1::2]
    return result
