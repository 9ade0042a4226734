"""From a caller's arguments to a request."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from ortgdn.arguments import require_integer, require_type, token_ids
from ortgdn.arrays import Array
from ortgdn.engine.keys import PromptKey, digest, key_of, key_with_digests
from ortgdn.engine.reply_text import ReplyText
from ortgdn.engine.request import FixedMask, Request, TokenMask
from ortgdn.engine.scheduling.landmarks import Landmarks
from ortgdn.engine.seeing.sight import Sight
from ortgdn.errors import ContextFull, OrtgdnError
from ortgdn.folder import ModelFolder
from ortgdn.generate.sampling import Sampling
from ortgdn.schemas import MOST_ALTERNATIVES
from ortgdn.stops import stop_strings
from ortgdn.tokenizer import Tokenizer, require_in_vocabulary
from ortgdn.vision.layout import Layout, rotary_positions
from ortgdn.vision.pictures import Picture

NEW_TOKENS = 256
"""A reply's limit unless the caller sets one."""
_SAMPLING_OPTIONS = frozenset(field.name for field in dataclasses.fields(Sampling))


class RequestMaker:
    """It does all the work that grows with a prompt, so that the caller's thread bears it."""

    def __init__(
        self, folder: ModelFolder, tokenizer: Tokenizer, context: int, sight: Sight
    ) -> None:
        self._sight, self._landmarks = sight, Landmarks.of(tokenizer)
        self._folder, self._tokenizer, self._context = folder, tokenizer, context

    def __call__(
        self,
        prompt: str | Sequence[int],
        *,
        max_new_tokens: int = NEW_TOKENS,
        min_new_tokens: int = 0,
        stop: str | Iterable[str] | None = None,
        stop_tokens: Iterable[int] | None = None,
        token_mask: Iterable[int] | TokenMask | None = None,
        prompt_logprobs: int | None = None,
        cache_salt: str | None = None,
        images: Sequence[Any] = (),
        videos: Sequence[Any] = (),
        embeddings: Mapping[int, npt.ArrayLike] | None = None,
        positions: npt.ArrayLike | None = None,
        index: int = 0,
        **settings: Any,
    ) -> Request:
        """`settings` are the fields of `Sampling`.

        The text ends before the first of the `stop` strings. `stop_tokens` replaces the model's
        own. `token_mask` lists the tokens that are allowed, or is asked for them before each one.
        `prompt_logprobs` scores the prompt, with so many alternatives for each token. Only requests
        with the same `cache_salt` share checkpoints. The prompt has a placeholder for each of
        `images` and `videos`. `embeddings` maps a token's index to `[n, H]` rows, which replace the
        embeddings of `n` tokens from there on. `positions` `[3, length]` are the prompt's rotary
        positions in time, height and width.
        """
        for name in settings.keys() - _SAMPLING_OPTIONS:
            raise OrtgdnError(f"there is no option {name}")
        if prompt_logprobs is not None:
            require_integer("prompt_logprobs", prompt_logprobs, 0, MOST_ALTERNATIVES)
        require_integer("max_new_tokens", max_new_tokens, int(prompt_logprobs is None))
        require_integer("min_new_tokens", min_new_tokens, 0, max_new_tokens)
        require_integer("index", index, 0)
        require_type("cache_salt", cache_salt, str | None, "text")
        sampling, vocab_size = Sampling(**settings), self._folder.vocab_size
        if sampling.logit_bias:
            token_ids("logit_bias", sampling.logit_bias, vocab_size)
            sampling = dataclasses.replace(sampling, logit_bias=dict(sampling.logit_bias))
        stops = self._folder.stop_tokens if stop_tokens is None else stop_tokens
        stops = frozenset(token_ids("stop_tokens", stops))
        if token_mask is not None and not callable(token_mask):
            if not (allowed := token_ids("token_mask", token_mask, vocab_size)):
                raise OrtgdnError("token_mask is empty: allow at least one token")
            token_mask = FixedMask.of(allowed, vocab_size)
        visuals = self._sight.given("image", images) + self._sight.given("video", videos)
        if visuals and (embeddings or positions is not None):
            raise OrtgdnError("embeddings and positions cannot be combined with images or videos")
        layout = self._sight.expand(self._prompt_tokens(prompt), visuals)
        self._require_room(layout, room=min(max_new_tokens, 1))
        salt = b"" if cache_salt is None else digest(cache_salt.encode(errors="surrogatepass"))
        tokens, pictures = layout.tokens, self._sight.pictures(layout, salt)
        rows = self._embeddings(embeddings, len(tokens))
        places = None if positions is None else _positions(positions, len(tokens))
        random = np.random.default_rng(np.random.SeedSequence(sampling.seed, spawn_key=[index]))
        return Request(
            tokens=tokens,
            prompt_length=len(tokens),
            prompt_key=self._key(tokens, salt, rows, places, pictures),
            limit=min(len(tokens) + max_new_tokens, self._context),
            least=min_new_tokens and len(tokens) + min_new_tokens,
            index=index,
            stop_tokens=stops,
            sampling=sampling,
            random=random,
            noise_seed=int(random.bit_generator.random_raw()),
            token_mask=token_mask,
            embeddings=rows,
            pictures=pictures,
            positions=rotary_positions(len(tokens), pictures) if pictures else places,
            prompt_alternatives=prompt_logprobs,
            reply=ReplyText(self._tokenizer, stop_strings(stop)),
        )

    def _prompt_tokens(self, prompt: str | Sequence[int]) -> list[int]:
        if isinstance(prompt, str):
            tokens = self._tokenizer.encode(prompt)
            require_in_vocabulary(tokens, self._folder.vocab_size)
        else:
            tokens = token_ids("a prompt that is not text", prompt, self._folder.vocab_size)
        if not tokens:
            raise OrtgdnError("a prompt is empty: give it at least one token")
        return tokens

    def _require_room(self, layout: Layout, room: int) -> None:
        if len(layout.tokens) + room > self._context:
            more = ", or send fewer or smaller images" if layout.starts else ""
            more += "" if self._context == self._folder.context_length else ", or raise kv_tokens"
            raise ContextFull(len(layout.tokens), self._context, f"shorten it{more}")

    def _embeddings(self, given: Any, length: int) -> dict[int, Array]:
        require_type("embeddings", given, Mapping | None, "a mapping from a token's index to rows")
        if given and not self._sight.row_size:
            raise OrtgdnError(f"{self._folder.model} has no embedding that rows could replace")
        for start in given or ():
            require_integer("an index in embeddings", start, 0)
        found, end = {}, 0
        for start in sorted(given or ()):
            rows = _array("embeddings", given[start], "iufV").astype(np.float32, order="C")
            if rows.shape[1:] != (self._sight.row_size,):
                shape = f"[n, {self._sight.row_size}]"
                raise OrtgdnError(f"embeddings must be {shape}, not {list(rows.shape)}")
            if start < end or start + len(rows) > length:
                raise OrtgdnError(f"the embeddings at {start} overlap others or the prompt's end")
            found[int(start)], end = rows, start + len(rows)
        return found

    def _key(
        self,
        tokens: list[int],
        salt: bytes,
        rows: dict[int, Array],
        positions: Array | None,
        pictures: dict[int, Picture],
    ) -> PromptKey:
        key, marks = key_of(tokens), self._landmarks
        return PromptKey(
            key_with_digests(key, rows, pictures, positions),
            salt,
            marks.system_end(key),
            marks.question_end(key),
            marks.reply_start(key),
        )


def _positions(given: Any, length: int) -> Array:
    """None may exceed the last token's index, so that a request never outruns the rotary tables."""
    positions = _array("positions", given, "iu")
    if positions.shape != (3, length):
        raise OrtgdnError(f"positions must be [3, {length}], not {list(positions.shape)}")
    if positions.min() < 0 or positions.max() >= length:
        raise OrtgdnError(f"positions must be from 0 to {length - 1}, the prompt's last index")
    return positions.astype(np.int32, order="C")


def _array(name: str, given: Any, kinds: str) -> Array:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError) as error:
        raise OrtgdnError(f"{name} must be an array: {error}") from error
    if array.dtype.kind not in kinds:
        raise OrtgdnError(f"{name} cannot have the type {array.dtype}")
    return array
