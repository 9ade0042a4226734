"""From a caller's arguments to a request."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ortgdn.arguments import require_integer, require_type, token_ids
from ortgdn.engine.reply import Reply
from ortgdn.engine.request import Request, TokenMask
from ortgdn.errors import OrtgdnError
from ortgdn.generate.sampling import Sampling
from ortgdn.tokenizer import require_in_vocabulary

if TYPE_CHECKING:
    from ortgdn.engine.engine import Engine

_SAMPLING_OPTIONS = frozenset(field.name for field in dataclasses.fields(Sampling))


def make_request(
    engine: "Engine",
    prompt: str | Sequence[int],
    *,
    max_new_tokens: int = 256,
    stop: str | Iterable[str] | None = None,
    stop_tokens: Iterable[int] | None = None,
    token_mask: Iterable[int] | TokenMask | None = None,
    index: int = 0,
    **settings: Any,
) -> Request:
    """`settings` are the fields of `Sampling`.

    The text ends before the first of the `stop` strings. `stop_tokens` replaces the model's own.
    `token_mask` lists the tokens that are allowed, or is asked for them before each one.
    """
    for name in settings.keys() - _SAMPLING_OPTIONS:
        raise OrtgdnError(f"there is no option {name}")
    require_integer("max_new_tokens", max_new_tokens, 1)
    require_integer("index", index, 0)
    sampling, vocab_size = Sampling(**settings), engine.folder.vocab_size
    if sampling.logit_bias:
        token_ids("logit_bias", sampling.logit_bias, vocab_size)
        sampling = dataclasses.replace(sampling, logit_bias=dict(sampling.logit_bias))
    stops = (
        engine.folder.stop_tokens if stop_tokens is None else token_ids("stop_tokens", stop_tokens)
    )
    if token_mask is not None and not callable(token_mask):
        token_mask = _fixed_mask(token_ids("token_mask", token_mask, vocab_size), vocab_size)
    tokens = _prompt_tokens(engine, prompt)
    random = np.random.default_rng(np.random.SeedSequence(sampling.seed, spawn_key=[index]))
    return Request(
        index,
        tokens,
        min(len(tokens) + max_new_tokens, engine.context_length),
        frozenset(stops),
        sampling,
        random,
        engine.drafting.most,
        prompt_length=len(tokens),
        noise_seed=int(random.bit_generator.random_raw()),
        token_mask=token_mask,
        reply=Reply(engine.tokenizer, _stop_strings(stop)),
    )


def _prompt_tokens(engine: "Engine", prompt: str | Sequence[int]) -> list[int]:
    vocab_size, context = engine.folder.vocab_size, engine.context_length
    if isinstance(prompt, str):
        tokens = engine.tokenizer.encode(prompt)
        require_in_vocabulary(tokens, vocab_size)
    else:
        tokens = token_ids("a prompt that is not text", prompt, vocab_size)
    if not tokens:
        raise OrtgdnError("a prompt is empty: give it at least one token")
    if len(tokens) >= context:
        remedy = "" if context == engine.folder.context_length else ", or raise kv_tokens"
        raise OrtgdnError(
            f"a prompt has {len(tokens)} tokens, which leaves no room in the context length "
            f"of {context}: shorten it{remedy}"
        )
    return tokens


def _stop_strings(stop: str | Iterable[str] | None) -> list[str]:
    require_type("stop", stop, Iterable | None, "text or a list of texts")
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    for text in stops:
        require_type("a stop string", text, str, "text; token ids go in stop_tokens")
        if not text:
            raise OrtgdnError("a stop string is empty: give it at least one character")
    return stops


def _fixed_mask(tokens: list[int], vocab_size: int) -> TokenMask:
    if not tokens:
        raise OrtgdnError("token_mask is empty: allow at least one token")
    allowed = np.zeros(vocab_size + -vocab_size % 32, bool)
    allowed[tokens] = True
    words = np.packbits(allowed, bitorder="little").view(np.int32)
    return lambda _: words
