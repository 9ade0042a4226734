"""Running a region on trials."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.gated_delta_mixer.identify import trials
from ortgdn.fusions.gated_delta_mixer.identify.candidates import Candidates, Taps
from ortgdn.fusions.gated_delta_mixer.identify.runner import Results, RunError, Runner
from ortgdn.fusions.gated_delta_mixer.identify.sizes import Size, Sizes
from ortgdn.fusions.gated_delta_mixer.identify.trials import Trial
from ortgdn.fusions.gated_delta_mixer.region import RECURRENCES
from ortgdn.fusions.layer.replace import Exit
from ortgdn.graph.dims import static_dims
from ortgdn.graph.flow import Flow

_USUAL_CONV_WIDTH = 4


class Probe:
    """Loads a cutout, finds a size at which it runs, and learns what its exits are."""

    def __init__(self, cutout: onnx.ModelProto, taps: Taps, flow: Flow, hint: Size | None) -> None:
        self.region = taps.region
        self.sizes = Sizes(self.region, flow)
        self.notes: list[str] = []
        self.state_shapes = self._declared_state_shapes(taps)
        problem = "its output has the wrong size or is zero"
        try:
            self.runner = Runner(cutout)
        except RunError as error:
            raise DeclinedError(f"ONNX Runtime cannot load it: {error}") from error
        for size in self._starts(hint):
            trial = self.template(size)
            (seen,) = self.run([trial], taps.values())
            if isinstance(seen, RunError):
                problem = str(seen)
                continue
            self.candidates = Candidates(taps, seen, flow)
            self.exits = [self._classify(v, seen[v].shape, trial) for v in self.region.exits]
            if any(exit.role == "output" for exit in self.exits) and self._is_whole(trial, seen):
                self.start = size
                self._finish_state_shapes(seen)
                return
        raise DeclinedError(f"it runs at no length that was tried: {problem}")

    def _starts(self, hint: Size | None) -> Iterator[Size]:
        starts = self.sizes.starts()
        if hint and (hint.batch, hint.length) in starts:
            yield hint
        for batch, length in starts:
            if self.region.outer_shapes:
                yield Size(batch, length, masks_span_past=True)
            yield Size(batch, length)

    def _declared_state_shapes(self, taps: Taps) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for role in ("past_conv", "past_recurrent"):
            if value := self.region.inputs.get(role):
                dims = (static_dims(value) or [])[1:]
                if role == "past_conv" and not all(isinstance(dim, int) for dim in dims):
                    # transformers leaves open a width that is always the conv's.
                    weight = static_dims(taps.conv_weight) or [None, _USUAL_CONV_WIDTH]
                    fixed = zip(dims, (weight[0], weight[-1]), strict=True)
                    dims = [dim if isinstance(dim, int) else usual for dim, usual in fixed]
                    self.notes.append(f"the conv state must now be {dims[-1]} wide")
                shapes[role] = tuple(dim for dim in dims if isinstance(dim, int))
                if len(shapes[role]) < len(dims):
                    raise DeclinedError(f"the graph does not declare the size of {value.name}")
        return shapes

    def _classify(self, value: ir.Value, shape: tuple[int, ...], trial: Trial) -> Exit:
        channels, tokens = self.candidates.channels, trial.tokens.shape[:-1]
        conv_channels, width = len(channels.qkv), len(channels.z)
        is_final = value.is_graph_output() or any(
            node.op_type == "StateCommit" for node in value.consumers()
        )
        if shape == (*tokens, width):
            return Exit(value, "output")
        if is_final and len(shape) == 4 and shape[1] == len(channels.b):
            return Exit(value, "present_recurrent")
        if len(shape) == 3 and conv_channels in shape[1:]:
            return Exit(value, "present_conv" if shape[1] == conv_channels else "conv_update")
        if math.prod(shape) == math.prod(tokens) * width:
            keeps_tokens = shape[: len(tokens)] == tokens and len(shape) > len(tokens)
            leading = (0,) * len(tokens) if keeps_tokens else (-1,)
            return Exit(value, "output", leading + shape[len(leading) :])
        return Exit(value, "recurrent_update")

    def _finish_state_shapes(self, seen: Results) -> None:
        shapes = {exit.role: seen[exit.value].shape[1:] for exit in self.exits}
        given = self.state_shapes
        self.recurrent_shape = given.get("past_recurrent") or shapes.get("present_recurrent")
        conv_shape = given.get("past_conv") or shapes.get("present_conv")
        if conv_shape and conv_shape[0] != len(self.candidates.channels.qkv):
            raise DeclinedError("the conv state is not [batch, channels, tokens]")
        self.history = conv_shape[1] if conv_shape else None

    def template(self, size: Size) -> Trial:
        return trials.numbered(self.region, size, self.state_shapes)

    def sized(self, batch: int, length: int, past: int) -> Size:
        return dataclasses.replace(self.start, batch=batch, length=length, past=past)

    def feeds(self, trial: Trial) -> Results:
        region = self.region
        borders = np.cumsum([source.width for source in region.sources])[:-1]
        parts = np.split(trial.tokens, borders, axis=-1)
        feeds: Results = {s.value: x.copy() for s, x in zip(region.sources, parts, strict=True)}
        feeds |= {value: trial.inputs[role] for role, value in region.inputs.items()}
        return feeds | self.sizes.outer_shapes(trial.size)

    def run(self, each: Sequence[Trial], taps: Sequence[ir.Value] = ()) -> list[Results | RunError]:
        return self.runner.run(list(map(self.feeds, each)), [*self.region.exits, *taps])

    def run_if_supported(self, each: Sequence[Trial]) -> list[Results | None]:
        return list(map(self.supported, each, self.run(each)))

    def supported(self, trial: Trial, results: Results | RunError) -> Results | None:
        """None if the source failed, or is a trace that plainly was not made for this size."""
        if isinstance(results, RunError) or not self._is_whole(trial, results):
            return None
        # A trace of a longer prompt does not pad a short one to fill the conv state.
        widths = [
            results[exit.value].shape[-1] for exit in self.exits if exit.role == "present_conv"
        ]
        unpadded = trial.size.length in widths and trial.size.length < (self.history or 0)
        return results if not unpadded or "past_conv" in self.state_shapes else None

    def _is_whole(self, trial: Trial, results: Results) -> bool:
        """False if unrolled nodes stopped at their traced length, leaving tokens out or zero."""
        width = len(self.candidates.channels.z)
        if self.region.form in RECURRENCES or not trial.size.length:
            return True
        return all(
            output.size == math.prod(trial.tokens.shape[:-1]) * width
            and output.reshape(-1, width)[trial.size.length - 1].any()
            for output in (results[exit.value] for exit in self.exits if exit.role == "output")
        )
