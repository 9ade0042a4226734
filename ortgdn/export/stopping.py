"""The tokens that end a reply, and the one that pads."""

import re
from collections.abc import Sequence

from ortgdn.errors import OrtgdnError
from ortgdn.export.turns import after_reply
from ortgdn.jsonfile import Settings
from ortgdn.tokenizer import Tokenizer
from ortgdn.tokenizer.files import SPECIAL_TOKENS

_MARKER = re.compile(r"<\|[^<>|]+\|>")


def stop_tokens(
    configs: Sequence[Settings], tokenizer: Tokenizer | None, vocab_size: int, notes: list[str]
) -> list[int]:
    """From every place that names one: fine-tunes often name their end of turn in only one."""
    tokens = [token for config in configs for token in config.integers("eos_token_id")]
    if tokenizer:
        older = tokenizer.definition.settings.file.with_name(SPECIAL_TOKENS)
        end = Settings.read(older, optional=True).values.get("eos_token")
        texts = [end.get("content") if isinstance(end, dict) else end]
        for config in configs:
            strings = config.values.get("stop_strings", [])
            texts += strings if isinstance(strings, list) else [strings]
        tokens += [token for token in [tokenizer.end_token] if token is not None]
        for text in (text for text in texts if isinstance(text, str)):
            if len(spelt := tokenizer.encode(text)) == 1:
                tokens += spelt
            else:
                notes.append(f"replies do not stop at {text!r}, which is not one token")
        if (end := _end_of_turn(tokenizer, notes)) is not None and end not in tokens:
            tokens.append(end)
            notes.append(f"replies also stop at {tokenizer.decode([end])}, as the template's do")
    if not (known := [token for token in dict.fromkeys(tokens) if token < vocab_size]):
        notes.append("the checkpoint names no stop token that the model has, so replies do not end")
    return known


def pad_token(
    configs: Sequence[Settings], tokenizer: Tokenizer | None, vocab_size: int, stops: list[int]
) -> int:
    own = tokenizer.named_token("pad_token") if tokenizer else None
    # Some configs say -1 for none.
    named = [config.values.get("pad_token_id") for config in configs]
    return next(t for t in (own, *named, *stops, 0) if type(t) is int and 0 <= t < vocab_size)


def _end_of_turn(tokenizer: Tokenizer, notes: list[str]) -> int | None:
    """The added token that the chat template puts after a reply; a special one, if it has one."""
    if tokenizer.template is None:
        return None
    try:
        after = after_reply(tokenizer)
    except OrtgdnError as error:
        notes.append(f"the chat template fails on a plain chat ({error.__cause__})")
        return None
    marker = _MARKER.match(after.lstrip())
    if marker and len(tokenizer.encode(marker[0])) > 1:
        notes.append(f"the chat template ends replies with {marker[0]}, which is not one token")
    added = tokenizer.backend.get_added_tokens_decoder()
    found = [token for token in tokenizer.encode(after) if token in added]
    return min(found, key=lambda token: not added[token].special, default=None)
