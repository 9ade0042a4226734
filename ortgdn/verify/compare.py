"""Running two models through the same steps and measuring each output's difference."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import onnx
import onnx_ir as ir

from ortgdn import modelfile
from ortgdn.errors import OrtgdnError
from ortgdn.folder import VERIFY_LOGITS
from ortgdn.fusions.folders import find_decoder
from ortgdn.graph.flow import static_dims
from ortgdn.runtime import Device
from ortgdn.scratch import temporary_folder
from ortgdn.verify.feeds import Driver, Feed, read_feeds
from ortgdn.verify.outputs import OutputError, last_token, measure, native_states, relative_error
from ortgdn.verify.running import drive, run

__all__ = ["Comparison", "Library", "OutputError", "compare", "relative_error", "run"]

Model = str | os.PathLike[str] | onnx.ModelProto | ir.Model
Library = Literal["second", "both", "none"]
FLOAT_TOLERANCE, REDUCED_TOLERANCE = 1e-4, 3e-2
_UPDATES = "state_update."


@dataclass(frozen=True)
class Comparison:
    passed: bool
    tolerance: float
    steps: int
    outputs: list[OutputError]
    unmatched: list[str]
    """Outputs that only one of the models has."""
    skipped: list[str]
    """Captured updates, whose entries past a step's last token are unspecified."""
    missing: list[str] = field(default_factory=list)
    """The first model's results, such as its logits, that the second lacks. Any is a failure."""
    notes: list[str] = field(default_factory=list)


def compare(
    first: Model,
    second: Model,
    *,
    feeds: str | os.PathLike[str] | None = None,
    batch: int = 1,
    tokens: int = 7,
    decode_steps: int = 3,
    device: Device = "cpu",
    library: Library = "second",
    tolerance: float | None = None,
) -> Comparison:
    """Run a prefill of `tokens` and then decode steps, each model on its own states.

    A model is a file, a folder, a `ModelProto` or an `onnx_ir.Model`. With `feeds`, its steps are
    run instead, and only inputs that it lacks are made up. The default tolerance is looser if
    either model is quantised or in half precision.
    """
    with _on_disk(first) as first_path, _on_disk(second) as second_path:
        paths = first_path, second_path
        graphs = [modelfile.load(path).graph for path in paths]
        if tolerance is None:
            tolerance = REDUCED_TOLERANCE if any(map(_is_reduced, graphs)) else FLOAT_TOLERANCE
        steps = _steps(graphs, feeds, batch, tokens, decode_steps)
        expected = drive(first_path, graphs[0], steps, batch, device, library == "both")
        results = []
        for transposed in _layouts(graphs):
            pasts = set(Driver(graphs[1], batch, 0).pasts_of(transposed))
            given = [(length, _transpose(feed, pasts)) for length, feed in steps]
            actual = drive(second_path, graphs[1], given, batch, device, library != "none")
            actual = [_transpose(outputs, transposed) for outputs in actual]
            results.append(_judge(expected, actual, _results(graphs[0]), tolerance))
            if transposed:
                results[-1].notes.append("The recurrent states are compared transposed.")
            if results[-1].passed:
                break
    return min(results, key=lambda result: sum(x.fails(result.tolerance) for x in result.outputs))


@contextlib.contextmanager
def _on_disk(model: Model) -> Iterator[Path]:
    if not isinstance(model, onnx.ModelProto | ir.Model):
        yield find_decoder(Path(model))
        return
    with temporary_folder() as folder:
        modelfile.save(
            model if isinstance(model, ir.Model) else modelfile.from_proto(model), folder
        )
        yield modelfile.locate(folder)


def _steps(
    graphs: list[ir.Graph],
    feeds: str | os.PathLike[str] | None,
    batch: int,
    tokens: int,
    decode_steps: int,
) -> list[tuple[int, Feed]]:
    """Each step's length, and the inputs that are given for it."""
    if feeds is None:
        stateful = all(Driver(graph, batch, 0).has_state for graph in graphs)
        return [(length, {}) for length in [tokens] + [1] * decode_steps * stateful]
    steps = [(tokens, given) for given in read_feeds(Path(feeds))]
    known = {value.name for graph in graphs for value in graph.inputs}
    if unknown := [name for _, given in steps for name in given if name not in known]:
        raise OrtgdnError(
            f"{feeds} holds {unknown[0]}, which is no input of either model: "
            "name its arrays step<i>/in/<input>"
        )
    return steps


def _layouts(graphs: list[ir.Graph]) -> list[set[str]]:
    """The sets of states that the second model may hold transposed, as after `--native-state`."""
    first, second = ({value.name: static_dims(value) for value in g.outputs} for g in graphs)
    unlike = (native_states(graphs[0]) ^ native_states(graphs[1])) & first.keys() & second.keys()
    heads = [(first[name] or [])[2:] + (second[name] or [])[2:] for name in unlike]
    for sizes in heads:
        if len(sizes) == 4 and all(isinstance(x, int) for x in sizes) and sizes[0] != sizes[1]:
            return [unlike if sizes[:2] != sizes[2:] else set()]
    return [set(), unlike] if unlike else [set()]  # a square state does not tell


def _transpose(arrays: Feed, names: set[str]) -> Feed:
    return {
        name: array.swapaxes(2, 3) if name in names and array.ndim == 4 else array
        for name, array in arrays.items()
    }


def _results(graph: ir.Graph) -> list[str]:
    """The outputs that are no states, and that are there with or without drafting."""
    names, driver = [value.name or "" for value in graph.outputs], Driver(graph, 1, 0)
    others = ("present", _UPDATES, VERIFY_LOGITS)
    return [name for name in names if not name.startswith(others) and not driver.pasts_of([name])]


def _judge(
    expected: list[Feed], actual: list[Feed], results: list[str], tolerance: float
) -> Comparison:
    in_both = [name for name in expected[0] if name in actual[0]]
    skipped = [name for name in in_both if name.startswith(_UPDATES)]
    if len(in_both) == len(skipped):
        raise OrtgdnError(
            "the models have no output name in common: compare a model with its source"
        )
    outputs, notes = [], []
    for name in (name for name in in_both if name not in skipped):
        pairs = [(e[name], a[name]) for e, a in zip(expected, actual, strict=True)]
        if name == "logits":
            whole = [x.shape for pair in pairs for x in pair]
            pairs = [(last_token(e, a), last_token(a, e)) for e, a in pairs]
            if whole != [x.shape for pair in pairs for x in pair]:
                notes.append("One model gives only the last token's logits, so those are compared.")
        outputs.append(measure(name, *zip(*pairs, strict=True)))
    missing = [name for name in results if name not in actual[0]]
    passed = not missing and not any(output.fails(tolerance) for output in outputs)
    if "logits" in actual[0].keys() - expected[0].keys():
        passed = False
        notes.append("Only the second model has logits.")
    elif not results:
        passed = False
        notes.append("The first model has no output but states, so no result was compared.")
    unmatched = sorted(expected[0].keys() ^ actual[0].keys())
    return Comparison(passed, tolerance, len(expected), outputs, unmatched, skipped, missing, notes)


def _is_reduced(graph: ir.Graph) -> bool:
    halves = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    codes = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT4, ir.DataType.UINT4)
    return any(
        value.dtype in halves or (value.dtype in codes and len(value.shape or ()) > 1)
        for value in graph.initializers.values()
    )
