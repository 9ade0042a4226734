"""The interface for generating text."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ortgdn.errors import OrtgdnError
from ortgdn.folder import ModelFolder
from ortgdn.generate.decoder import Decoder
from ortgdn.generate.device import Execution
from ortgdn.generate.drafters import Drafter, ModelDrafter, NgramDrafter
from ortgdn.generate.lanes import Lanes, lanes_for
from ortgdn.generate.request import FinishReason, Request
from ortgdn.generate.sampling import Sampling
from ortgdn.generate.scheduler import decode
from ortgdn.generate.text import TextStream, Tokenizer
from ortgdn.runtime import Device

_MOST_THREADS = 1024


@dataclass
class Completion:
    prompt: str
    text: str
    """Without the stop token."""
    tokens: list[int]
    """The new tokens only, with the stop token."""
    finish_reason: FinishReason | None = None
    time_to_first_token: float = 0.0
    """Seconds from the start of the call, any wait for a lane included."""


@dataclass(frozen=True)
class Generation:
    results: list[Completion]
    target_calls: int
    """Runs of the target model: one for each prefill chunk, and one a step for all lanes."""
    seconds: float
    time_to_first_token: float
    tokens_per_second: float
    """All new tokens over `seconds`, which includes prefill."""
    mean_accepted_length: float
    """New tokens for each lane and step after prefill; 1 without a drafter."""


class Generator:
    """Generates from a folder that `export` wrote. One call runs at a time.

    `draft` is "ngram", the folder of a smaller model with the same vocabulary, or a `Drafter`. It
    guesses up to `draft_tokens` a step, by default as many as the export allows. Up to `lanes`
    prompts run at once. `device` defaults to the one that the folder was exported for.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        device: Device | None = None,
        draft: str | os.PathLike[str] | Drafter | None = None,
        draft_tokens: int | None = None,
        lanes: int = 8,
        prefill_chunk: int | None = None,
        threads: int | None = None,
    ) -> None:
        _require_positive(
            lanes=lanes, draft_tokens=draft_tokens, prefill_chunk=prefill_chunk, threads=threads
        )
        if threads and threads > _MOST_THREADS:
            raise OrtgdnError(f"threads is {threads}, but must be at most {_MOST_THREADS}")
        self._folder, made_for = _open_export(folder)
        self.tokenizer = Tokenizer(self._folder.path)
        self.context_length = self._folder.context_length
        self._most_lanes, self._prefill_chunk = lanes, prefill_chunk
        self._execution = Execution(threads=threads or 0)
        self._target = Decoder(self._folder, device or made_for, self._execution)
        self._lanes: Lanes | None = None

        room = self._target.verify_tokens - 1
        self._draft_tokens = draft_tokens or room
        if draft is not None and not 0 < self._draft_tokens <= room:
            raise OrtgdnError(
                f"{self._folder.path} can verify {room} draft tokens: export it again with "
                "a larger --draft-tokens (at most 7)"
            )
        self._drafter = self._load_drafter(draft) if isinstance(draft, str | os.PathLike) else draft

    def generate(
        self,
        prompts: str | Sequence[str],
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
        on_text: Callable[[int, str], None] | None = None,
    ) -> Generation:
        """Continue each prompt; `tokenizer.render` makes one from chat messages.

        `stop_tokens` replaces the model's own. `on_text` gets a prompt's index and each new piece
        of its text as soon as that is known.
        """
        start = time.perf_counter()
        prompts = [prompts] if isinstance(prompts, str) else prompts
        _require_positive(max_new_tokens=max_new_tokens, prompts=len(prompts))
        sampling = Sampling(temperature, top_k, top_p, seed)
        stops = frozenset(self.stop_tokens if stop_tokens is None else stop_tokens)
        randoms = np.random.default_rng(seed).spawn(len(prompts))
        requests = []
        for index, tokens in enumerate(map(self._encode, prompts)):
            limit = min(len(tokens) + max_new_tokens, self.context_length)
            requests.append(
                Request(index, tokens, limit, stops, sampling, randoms[index], self._draft_tokens)
            )

        count, capacity = min(len(requests), self._most_lanes), max(r.limit for r in requests)
        self._lanes = lanes = lanes_for(self._target, count, capacity, reuse=self._lanes)
        if self._drafter:
            self._drafter.prepare(count, capacity)
        results = [Completion(prompt, "", []) for prompt in prompts]
        streams = [TextStream(self.tokenizer) for _ in prompts]
        calls_before, steps = lanes.calls, []
        for request, tokens in decode(
            requests, lanes, count, self._drafter, self._draft_tokens, self._prefill_chunk
        ):
            result, reason = results[request.index], request.finish_reason
            if result.tokens:
                steps.append(len(tokens))
            else:
                result.time_to_first_token = time.perf_counter() - start
            shown = tokens[:-1] if reason == "stop" else tokens
            text = streams[request.index].add(shown, last=reason is not None)
            result.tokens += tokens
            result.text += text
            result.finish_reason = reason
            if on_text and text:
                on_text(request.index, text)

        seconds = time.perf_counter() - start
        return Generation(
            results=results,
            target_calls=lanes.calls - calls_before,
            seconds=seconds,
            time_to_first_token=results[0].time_to_first_token,
            tokens_per_second=sum(len(result.tokens) for result in results) / seconds,
            mean_accepted_length=float(np.mean(steps or [1])),
        )

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The tokens with which the model ends its text."""
        return self._folder.stop_tokens

    def _encode(self, prompt: str) -> list[int]:
        tokens = self.tokenizer.encode(prompt)
        if not tokens:
            raise OrtgdnError("a prompt is empty: give it at least one token")
        if len(tokens) >= self.context_length:
            raise OrtgdnError(
                f"a prompt has {len(tokens)} tokens, which leaves no room in the context length "
                f"of {self.context_length}: shorten it"
            )
        if max(tokens) >= self._folder.vocab_size:
            raise OrtgdnError(
                f"the tokenizer gives token {max(tokens)}, but the model has only "
                f"{self._folder.vocab_size}: use the tokenizer that came with the checkpoint"
            )
        return tokens

    def _load_drafter(self, draft: str | os.PathLike[str]) -> Drafter:
        if draft == "ngram":
            return NgramDrafter()
        folder, _ = _open_export(draft)
        same_tokens = Tokenizer(folder.path).vocabulary() == self.tokenizer.vocabulary()
        if not same_tokens or folder.vocab_size != self._folder.vocab_size:
            raise OrtgdnError(
                f"the drafter {folder.path} has another vocabulary than {self._folder.path}: "
                "use a model with the same tokenizer, or the ngram drafter"
            )
        self.context_length = min(self.context_length, folder.context_length)
        return ModelDrafter(Decoder(folder, self._target.device, self._execution))


def _open_export(path: str | os.PathLike[str]) -> tuple[ModelFolder, Device]:
    folder = ModelFolder.open(path)
    if folder.device is None:
        raise OrtgdnError(
            f"{folder.path} comes from another builder, whose graphs cannot keep lanes apart: "
            "run it with onnxruntime-genai, or export its checkpoint with `ortgdn export`"
        )
    return folder, folder.device


def _require_positive(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise OrtgdnError(f"{name} is {count}, but must be at least 1")
