"""Decoders that take turns outside the engine, such as one before and after fusing."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ortgdn.bench.timing import Step, median_seconds
from ortgdn.errors import OrtgdnError
from ortgdn.fusing.folders import find_decoder
from ortgdn.plain.decoder import PlainDecoder
from ortgdn.runtime import Device, options_for_turns

PREFILLS: dict[Device, tuple[int, ...]] = {"cuda": (2048, 8192), "cpu": (512,)}


@dataclass(frozen=True)
class StepTime:
    step: str
    """`prefill`, `decode`, `verify and commit`, or `round` and its drafter."""
    tokens: int
    past: int
    milliseconds: float
    lanes: int = 1
    bandwidth_share: float | None = None
    """How long a copy would take over the step's weights, states and cache, over its own time."""


@dataclass(frozen=True)
class Speedup:
    step: str
    tokens: int
    past: int
    against_ms: float
    model_ms: float
    speedup: float


def open_decoder(
    source: Path, device: Device, *, library: bool, threads: int | None = None
) -> PlainDecoder:
    """The model in a file or folder, whose threads rest while another takes its turn."""
    options = options_for_turns(threads)
    return PlainDecoder(find_decoder(source), device, library=library, options=options)


def speedups(against: Sequence[StepTime], model: Sequence[StepTime]) -> list[Speedup]:
    return [
        Speedup(
            a.step,
            a.tokens,
            a.past,
            a.milliseconds,
            b.milliseconds,
            a.milliseconds / b.milliseconds,
        )
        for a, b in zip(against, model, strict=True)
    ]


def time_sessions(decoders: Sequence[PlainDecoder], prompts: Sequence[int]) -> list[list[StepTime]]:
    """For each decoder, the median `session.run` of each prompt, and of a token after the shortest.

    Graphs with static shapes have only their one step.
    """
    fixed, *others = {decoder.interface.fixed_length for decoder in decoders}
    if others:
        raise OrtgdnError("the decoders take steps of different lengths: give two of one interface")
    room = min(decoder.context_length for decoder in decoders) - 1
    lengths = [fixed] if fixed else sorted({min(length, room) for length in prompts}, reverse=True)
    rows: list[list[StepTime]] = [[] for _ in decoders]

    def take_turns(tokens: int, past: int) -> None:
        steps: dict[str, Step] = {str(i): each.prepare(tokens) for i, each in enumerate(decoders)}
        try:
            times = median_seconds(steps)
        except OrtgdnError as error:
            hint = f"If {past + tokens} tokens are more than its context, lower --prompt-tokens."
            raise OrtgdnError(f"{error}\n{hint}") from error
        for own, seconds in zip(rows, times.values(), strict=True):
            own.append(StepTime("prefill" if tokens > 1 else "decode", tokens, past, seconds * 1e3))

    for length in lengths:
        for decoder in decoders:
            decoder.reset()
        take_turns(length, 0)
    for own in rows:
        own.reverse()
    if not fixed and all(decoder.interface.has_state for decoder in decoders):
        for decoder in decoders:
            decoder.carry()
        take_turns(1, lengths[-1])
    return rows
