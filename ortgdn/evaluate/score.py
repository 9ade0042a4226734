"""Perplexity, KL divergence and top-token agreement, a few tokens' logits at a time."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortgdn.arrays import Array
from ortgdn.engine.engine import Engine
from ortgdn.errors import OrtgdnError
from ortgdn.evaluate.decoder import ScoringDecoder
from ortgdn.evaluate.windows import TextWindows
from ortgdn.folder import ModelFolder
from ortgdn.runtime import Device, default_device

DEFAULT_CONTEXT = 2048
_LOGITS_A_STEP = 2**24
_MOST_TOKENS_A_STEP = 256


@dataclass(frozen=True)
class Evaluation:
    tokens: int
    """Those that were predicted: all but the text's first."""
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None
    """The mean KL divergence from the reference's distribution, in nats."""
    top1: float | None = None
    """The share of positions at which both models' likeliest token is the same."""


class _Run(NamedTuple):
    """Sums over some tokens of a window."""

    tokens: int
    losses: list[float]
    """Each model's."""
    divergence: float = 0.0
    agreed: int = 0


def evaluate(
    folder: str | os.PathLike[str],
    text: str | os.PathLike[str],
    against: str | os.PathLike[str] | None = None,
    *,
    context: int = DEFAULT_CONTEXT,
    device: Device | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Score the model in `folder` on the UTF-8 file `text`, and compare it with `against`.

    The text is cut into windows of `context` tokens, each of which starts from an empty state.
    `progress` is called with the tokens scored and an estimate of their total.
    """
    folders = [ModelFolder.open(path) for path in (folder, against) if path is not None]
    if context < 1:
        raise OrtgdnError(f"context is {context}: give a number of tokens, at least 1")
    if len({model.vocab_size for model in folders}) > 1:
        sizes = " and ".join(str(model.vocab_size) for model in folders)
        raise OrtgdnError(f"the models have vocabularies of {sizes} tokens: compare two exports")
    context = min(context, *(model.context_length for model in folders))
    reader = TextWindows(Path(text), folders)
    scorer: Callable[[Array], Iterator[_Run]] | None = None
    count, losses, divergence, agreed = 0, np.zeros(len(folders)), 0.0, 0
    for window in reader.windows(context):
        scorer = scorer or _scorer(folders, device, context)
        for run in scorer(window):
            count, losses = count + run.tokens, losses + run.losses
            divergence, agreed = divergence + run.divergence, agreed + run.agreed
            if progress:
                progress(count, reader.estimated_tokens - 1)
    if not count:
        raise OrtgdnError(f"{text} has fewer than two tokens: give a longer text")
    perplexity, *reference = (math.exp(min(loss / count, 700)) for loss in losses)
    if not reference:
        return Evaluation(count, perplexity)
    return Evaluation(count, perplexity, reference[0], max(divergence / count, 0.0), agreed / count)


def _scorer(
    folders: Sequence[ModelFolder], device: Device | None, context: int
) -> Callable[[Array], Iterator[_Run]]:
    """The engine gives no whole distributions to compare, and does not run every graph."""
    devices = [folder.device or device or default_device() for folder in folders]
    if len(folders) == 1 and context < folders[0].context_length:
        with contextlib.suppress(OrtgdnError):
            options: dict[str, Any] = {"lanes": 1, "kv_tokens": context + 1, "prefix_cache": False}
            return functools.partial(
                _on_engine, Engine(folders[0].path, device=devices[0], **options)
            )
    return functools.partial(_in_sessions, list(map(ScoringDecoder, folders, devices)))


def _on_engine(engine: Engine, window: Array) -> Iterator[_Run]:
    request = engine.add(window.tolist(), max_new_tokens=0, prompt_logprobs=0)
    while engine.busy:
        engine.step()
    loss = -sum(each.logprob for each in request.prompt_logprobs)
    if request.error or not math.isfinite(loss):
        raise OrtgdnError(
            request.error or f"{engine.folder.model} gives logits that are not finite"
        )
    yield _Run(len(window) - 1, [loss])


def _in_sessions(decoders: Sequence[ScoringDecoder], window: Array) -> Iterator[_Run]:
    size = max(min(_LOGITS_A_STEP // decoders[0].folder.vocab_size, _MOST_TOKENS_A_STEP), 1)
    for decoder in decoders:
        decoder.reset()
    for start in range(0, len(window) - 1, size):
        ids, scores = window[:-1][start : start + size], []
        for decoder in decoders:
            logits = decoder.step(ids[None])[0]
            if len(logits) < len(ids):
                raise OrtgdnError(
                    f"{decoder.folder.model} gives logits only for a step's last token: "
                    "build it with logits for all"
                )
            if not np.isfinite(logits).all():
                raise OrtgdnError(f"{decoder.folder.model} gives logits that are not finite")
            logits = logits - logits.max(1, keepdims=True)
            scores.append(logits - np.log(np.exp(logits).sum(1, keepdims=True)))
        targets = window[start + 1 : start + 1 + size]
        losses = [-score[np.arange(len(targets)), targets].sum(dtype="f8") for score in scores]
        if len(scores) == 1:
            yield _Run(len(targets), losses)
        else:
            ours, theirs = scores
            divergence = float((np.exp(theirs) * (theirs - ours)).sum(dtype="f8"))
            yield _Run(
                len(targets), losses, divergence, int((ours.argmax(1) == theirs.argmax(1)).sum())
            )
