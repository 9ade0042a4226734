"""Perplexity, KL divergence and top-token agreement, a few tokens' logits at a time."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ortgdn.errors import OrtgdnError
from ortgdn.evaluate.decoder import ScoringDecoder
from ortgdn.folder import ModelFolder
from ortgdn.reference.elementwise import Array
from ortgdn.runtime import Device, default_device
from ortgdn.tokenizer import Tokenizer, require_in_vocabulary

DEFAULT_CONTEXT = 2048
_LOGITS_A_STEP = 2**24
_MOST_TOKENS_A_STEP = 256
_CHARACTERS_A_PIECE = 2**16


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
    reader = _Text(Path(text), folders)
    decoders: list[ScoringDecoder] = []
    count, losses, divergence, agreed = 0, np.zeros(len(folders)), 0.0, 0
    for window in reader.windows(context):
        decoders = decoders or [
            ScoringDecoder(model, model.device or device or default_device()) for model in folders
        ]
        for targets, scores in _predictions(decoders, window):
            count += len(targets)
            losses -= [score[np.arange(len(targets)), targets].sum(dtype="f8") for score in scores]
            if against is not None:
                ours, theirs = scores
                divergence += float((np.exp(theirs) * (theirs - ours)).sum(dtype="f8"))
                agreed += int((ours.argmax(1) == theirs.argmax(1)).sum())
            if progress:
                progress(count, reader.estimated_tokens - 1)
    if not count:
        raise OrtgdnError(f"{text} has fewer than two tokens: give a longer text")
    perplexity, *reference = (math.exp(min(loss / count, 700)) for loss in losses)
    if not reference:
        return Evaluation(count, perplexity)
    return Evaluation(count, perplexity, reference[0], max(divergence / count, 0.0), agreed / count)


def _predictions(
    decoders: Sequence[ScoringDecoder], window: Array
) -> Iterator[tuple[Array, list[Array]]]:
    """Runs of the tokens after the first, with each model's log-probabilities for their places."""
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
        yield window[start + 1 : start + 1 + size], scores


class _Text:
    """A file's tokens, read a piece at a time. All the models must spell it alike."""

    def __init__(self, file: Path, folders: Sequence[ModelFolder]) -> None:
        if not file.exists() or file.is_dir():
            raise OrtgdnError(f"{file} is not a file: give a text to score")
        self._file, self._vocab_size = file, folders[0].vocab_size
        self._tokenizers = [Tokenizer(folder.path) for folder in folders]
        self.estimated_tokens = 0

    def windows(self, context: int) -> Iterator[Array]:
        """Each has `context` inputs and the token after them, which starts the next."""
        pending: list[int] = []
        tokens_read = bytes_read = 0
        for piece in self._pieces():
            tokens = self._encode(piece)
            tokens_read, bytes_read = tokens_read + len(tokens), bytes_read + len(piece.encode())
            self.estimated_tokens = int(
                tokens_read * max(self._file.stat().st_size / bytes_read, 1)
            )
            pending += tokens
            while len(pending) > context:
                yield np.array(pending[: context + 1])
                del pending[:context]
        if len(pending) > 1:
            yield np.array(pending)

    def _pieces(self) -> Iterator[str]:
        """Cut before a space that follows a letter, where byte-level split rules cut too."""
        rest = ""
        try:
            with self._file.open(encoding="utf-8-sig") as stream:
                while more := stream.read(_CHARACTERS_A_PIECE):
                    rest += more
                    if len(rest) > _CHARACTERS_A_PIECE:
                        cuts = (i for i in range(len(rest) - 1, 0, -1) if rest[i] in " \n")
                        cut = next((i for i in cuts if rest[i - 1].isalpha()), len(rest))
                        yield rest[:cut]
                        rest = rest[cut:]
        except UnicodeDecodeError as error:
            raise OrtgdnError(f"{self._file} is not UTF-8 text: save it as that") from error
        if rest:
            yield rest

    def _encode(self, piece: str) -> list[int]:
        tokens, *others = (tokenizer.encode(piece) for tokenizer in self._tokenizers)
        if any(other != tokens for other in others):
            raise OrtgdnError(
                "the models' tokenizers split the text differently: compare two exports"
            )
        require_in_vocabulary(tokens, self._vocab_size)
        return tokens
