"""Running two models through the same steps and measuring each output's difference."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import onnx
import onnx_ir as ir

from ortgdn import modelfile
from ortgdn.arguments import require_choice, require_integer, require_number
from ortgdn.errors import OrtgdnError
from ortgdn.folder import VERIFY_LOGITS
from ortgdn.fusing.folders import find_decoder
from ortgdn.graph.dims import static_dims
from ortgdn.modelfile.reading import from_proto, locate
from ortgdn.plain.decoder import PlainDecoder
from ortgdn.plain.interface import Interface
from ortgdn.plain.values import Feed
from ortgdn.runtime import Device, RuntimeFailure
from ortgdn.schemas import ops
from ortgdn.scratch import temporary_folder
from ortgdn.verify.feeds import read_feeds
from ortgdn.verify.outputs import OutputError, last_token, measure, native_states, specified
from ortgdn.verify.trials import Trial, made_up_trials

Model = str | os.PathLike[str] | onnx.ModelProto | ir.Model
Library = Literal["second", "both", "none"]
FLOAT_TOLERANCE, REDUCED_TOLERANCE = 1e-4, 3e-2
_UPDATES = "state_update."


@dataclass(frozen=True)
class Comparison:
    passed: bool
    tolerance: float
    steps: int
    """Of all trials."""
    outputs: list[OutputError]
    unmatched: list[str]
    """Outputs that only one of the models has."""
    skipped: list[str]
    """Captured updates, whose entries past a step's last token are unspecified."""
    missing: list[str] = field(default_factory=list)
    """The first model's results, such as its logits, that the second lacks. Any is a failure."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Expected:
    trial: Trial
    steps: list[Feed]
    counted: list[Feed] | None
    """If set, only these outputs are compared, and of each the elements that are true here."""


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

    Further trials vary the pieces, rows, states, positions and padding. One that the first model
    cannot run is left out, with a note.

    A model is a file, a folder, a `ModelProto` or an `onnx_ir.Model`. With `feeds`, its steps are
    run instead, and only inputs that it lacks are made up. The default tolerance is looser if
    either model has integer or half-precision weights.
    """
    require_integer("batch", batch, 1)
    require_integer("tokens", tokens, 1)
    require_integer("decode_steps", decode_steps, 0)
    require_choice("device", device, Device)
    require_choice("library", library, Library)
    if tolerance is not None:
        require_number("tolerance", tolerance, 0, math.inf)
    with _on_disk(first) as first_path, _on_disk(second) as second_path:
        paths = first_path, second_path
        graphs = [modelfile.load(path).graph for path in paths]
        if tolerance is None:
            tolerance = REDUCED_TOLERANCE if any(map(_is_reduced, graphs)) else FLOAT_TOLERANCE
        interfaces = [Interface(graph) for graph in graphs]
        if feeds is None:
            trials = made_up_trials(interfaces, batch, tokens, decode_steps)
        else:
            trials = [_given_trial(interfaces, Path(feeds), batch, tokens)]
        with _running(first_path, device, library == "both") as decoder:
            expected, left_out = _expectations(decoder, trials, tolerance)
        del decoder  # two models may not fit at once
        with _running(second_path, device, library != "none") as decoder:
            layouts = [
                (transposed, [each.trial.run(decoder, transposed) for each in expected])
                for transposed in _layouts(graphs)
            ]
        results = []
        for transposed, actual in layouts:
            results.append(_judge(expected, actual, _results(interfaces[0]), tolerance))
            results[-1].notes.extend(left_out)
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
        modelfile.save(model if isinstance(model, ir.Model) else from_proto(model), folder)
        yield locate(folder)


@contextlib.contextmanager
def _running(path: Path, device: Device, library: bool) -> Iterator[PlainDecoder]:
    """The model, with remedies added to its failures."""
    decoder = None
    try:
        yield (decoder := PlainDecoder(path, device, library=library))
    except RuntimeFailure as error:
        remedies = ["If its inputs follow other conventions, give them with --feeds."] * bool(
            decoder
        )
        if not library and any(op in str(error.__cause__) for op in ops()):
            remedies.append("If it needs the library, add --library both.")
        raise OrtgdnError(f"{error}\n{' '.join(remedies)}".rstrip()) from error


def _given_trial(pair: list[Interface], feeds: Path, batch: int, tokens: int) -> Trial:
    steps = read_feeds(feeds)
    known = {value.name for each in pair for value in each.graph.inputs}
    if unknown := [name for given in steps for name in given if name not in known]:
        raise OrtgdnError(
            f"{feeds} holds {unknown[0]}, which is no input of either model: "
            "name its arrays step<i>/in/<input>"
        )
    for name, array in (item for given in steps for item in given.items()):
        ranks = {len(each.dims(name)) for each in pair} - {0}
        if ranks and array.ndim not in ranks:
            raise OrtgdnError(f"{feeds} holds {name} with {array.ndim} axes: give it {max(ranks)}")
    return Trial("the given inputs", batch, [tokens] * len(steps), steps)


def _expectations(
    decoder: PlainDecoder, trials: list[Trial], tolerance: float
) -> tuple[list[_Expected], list[str]]:
    """The first model's outputs, and a note for each trial but the first that it cannot run."""
    expected: list[_Expected] = []
    notes = []
    for trial in trials:
        try:
            steps, counted = trial.run(decoder), None
            if trial.padding is not None:
                # What changes with the tokens in the padding is nothing that a caller can use.
                others = trial.with_other_padding().run(decoder)
                counted = [
                    {x: specified(one[x], other[x], tolerance) for x in _results(decoder.interface)}
                    for one, other in zip(steps, others, strict=True)
                ]
            expected.append(_Expected(trial, steps, counted))
        except RuntimeFailure:
            if not expected:
                raise
            notes.append(f"The first model does not run with {trial.name}, so that is left out.")
    return expected, notes


def _layouts(graphs: list[ir.Graph]) -> list[set[str]]:
    """The sets of states that the second model may hold transposed, as after `--native-state`."""
    first, second = ({value.name: static_dims(value) for value in g.outputs} for g in graphs)
    unlike = (native_states(graphs[0]) ^ native_states(graphs[1])) & first.keys() & second.keys()
    heads = [(first[name] or [])[2:] + (second[name] or [])[2:] for name in unlike]
    for sizes in heads:
        if len(sizes) == 4 and all(isinstance(x, int) for x in sizes) and sizes[0] != sizes[1]:
            return [unlike if sizes[:2] != sizes[2:] else set()]
    return [set(), unlike] if unlike else [set()]  # a square state does not tell


def _results(interface: Interface) -> list[str]:
    """The outputs that are no states, and that are there with or without drafting."""
    names = [value.name or "" for value in interface.graph.outputs]
    others = ("present", _UPDATES, VERIFY_LOGITS)
    return [x for x in names if not x.startswith(others) and not interface.pasts_of([x])]


def _error(name: str, expected: _Expected, actual: list[Feed]) -> OutputError:
    pairs = []
    for step, (firsts, seconds) in enumerate(zip(expected.steps, actual, strict=True)):
        first, second = firsts[name], seconds[name]
        counted = expected.counted[step][name] if expected.counted else None
        if name == "logits":
            counted = None if counted is None else last_token(counted, second)
            first, second = last_token(first, second), last_token(second, first)
        if counted is not None and first.shape == second.shape:
            first, second = first[counted], second[counted]
        pairs.append((first, second))
    return measure(name, pairs, expected.trial.name)


def _judge(
    expected: list[_Expected], actual: list[list[Feed]], results: list[str], tolerance: float
) -> Comparison:
    first, second = expected[0].steps[0], actual[0][0]
    in_both = [name for name in first if name in second]
    skipped = [name for name in in_both if name.startswith(_UPDATES)]
    if len(in_both) == len(skipped):
        raise OrtgdnError(
            "the models have no output name in common: compare a model with its source"
        )
    outputs, notes = [], []
    for name in (name for name in in_both if name not in skipped):
        errors = [
            _error(name, one, other)
            for one, other in zip(expected, actual, strict=True)
            if not one.counted or name in results
        ]
        # The earliest trial that fails is the simplest account of the fault.
        failures = (error for error in errors if error.fails(tolerance))
        outputs.append(next(failures, max(errors, key=lambda error: error.error or 0)))
    if "logits" in in_both:
        logits = first["logits"], second["logits"]
        if any(last_token(a, b).shape != a.shape for a, b in (logits, logits[::-1])):
            notes.append("One model gives only the last token's logits, so those are compared.")
    missing = [name for name in results if name not in second]
    passed = not missing and not any(output.fails(tolerance) for output in outputs)
    if "logits" in second.keys() - first.keys():
        passed = False
        notes.append("Only the second model has logits.")
    elif not results:
        passed = False
        notes.append("The first model has no output but states, so no result was compared.")
    unmatched, steps = sorted(first.keys() ^ second.keys()), sum(map(len, actual))
    return Comparison(passed, tolerance, steps, outputs, unmatched, skipped, missing, notes)


def _is_reduced(graph: ir.Graph) -> bool:
    halves = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    codes = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT4, ir.DataType.UINT4)
    return any(
        value.dtype in halves or (value.dtype in codes and len(value.shape or ()) > 1)
        for value in graph.initializers.values()
    )
