"""From messages to tokens, such that only the template can write a control token.

Before the template sees a text, each control token in it is replaced by a stand-in that nobody can
guess. The rendered prompt is cut at the tokens that remain, and the pieces between them are
restored and encoded by a tokenizer that knows no added token.
"""

import itertools
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers

from ortgdn.errors import ContextFull, OrtgdnError
from ortgdn.tokenizer import Tokenizer
from ortgdn.tokenizer.pieces import pieces_of
from ortgdn.tokenizer.template import Messages
from ortgdn.vision.pictures import Visual

_TRUSTED_ROLES = ("system", "assistant")
"""These may write tags such as `<think>`, though no special token."""
_SHORT_TEXT = 1024
_BYTES_A_TOKEN = 2
"""Fewer than ordinary text has."""


class HugePromptError(ContextFull):
    """Its `tokens` are only those that were counted."""

    def __str__(self) -> str:
        return f"a prompt has more tokens than the context length of {self.context}: {self.remedy}"


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    reasoning: bool = False
    """Whether the template has opened the reply's reasoning."""
    visuals: Sequence[Visual] = ()
    """Its images and videos, for each of which `tokens` has one placeholder."""

    def media(self) -> dict[str, list[Visual]]:
        """As options of `Engine.add`."""
        videos = [visual for visual in self.visuals if visual.times]
        images = [visual for visual in self.visuals if not visual.times]
        return {"images": images, "videos": videos} if self.visuals else {}


class Prompter:
    """It cheaply refuses a prompt far over the context, unless that may be of `any_length`."""

    def __init__(self, tokenizer: Tokenizer, context_length: int) -> None:
        self._tokenizer, self._context_length = tokenizer, context_length
        backend = tokenizer.backend
        self._plain = plain_tokenizer(backend)
        self._plain.normalizer = backend.normalizer
        added = backend.get_added_tokens_decoder()
        self._ids = {token.content: index for index, token in added.items()}
        special = [token.content for token in added.values() if token.special]
        tags = [text for text in self._ids if text.startswith("<")]
        self._added = any_of(self._ids)
        # Without the last character, which a template might supply.
        self._special = any_of(text[:-1] or text for text in special)
        self._control = any_of(text[:-1] or text for text in special + tags)
        self._mark = f"\ue000{secrets.token_hex(8)}"
        self._stand_in = re.compile(f"{self._mark}([0-9a-f]+)\ue000")

    def chat(
        self, messages: Messages, variables: Mapping[str, Any], *, any_length: bool = False
    ) -> Prompt:
        """`variables` are those of `Tokenizer.render`."""
        hidden = [
            self._hide(m, self._special if m["role"] in _TRUSTED_ROLES else self._control)
            for m in messages
        ]
        text = self._tokenizer.render(hidden, **self._hide(variables, self._control))
        reasoning = text.rstrip().endswith("<think>") or (
            bool(variables.get("continue_final_message"))
            and text.rfind("<think>") > text.rfind("</think>")
        )
        if self._mark not in text:
            return Prompt(self.encode(text, any_length=any_length), reasoning)
        parts = self._added.split(text)
        texts = [self._stand_in.sub(_restored, part) for part in parts[::2]]
        added = [self._ids[part] for part in parts[1::2]]
        return Prompt(self._tokens(self._plain, texts, added, any_length), reasoning)

    def encode(self, text: str, *, any_length: bool = False) -> list[int]:
        """Of raw text, in which control tokens count."""
        return self._tokens(self._tokenizer.backend, [text], [], any_length)

    def _tokens(
        self, backend: tokenizers.Tokenizer, texts: list[str], added: list[int], any_length: bool
    ) -> list[int]:
        """Of the texts, with one of `added` between each two."""
        context, size = self._context_length, sum(len(t.encode(errors="replace")) for t in texts)
        if size + len(added) > _BYTES_A_TOKEN * context:  # it may be huge
            tokens, most = _in_pieces(backend, texts, added), context + context // 10
            if len(start := list(itertools.islice(tokens, most))) == most:
                if any_length:
                    return [*start, *tokens]
                raise HugePromptError(most, context)
        whole, *rest = _encode(backend, texts)
        for token, following in zip(added, rest, strict=True):
            whole += [token, *following]
        return whole

    def _hide(self, value: Any, tokens: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return tokens.sub(lambda found: f"{self._mark}{found[0].encode().hex()}\ue000", value)
        if isinstance(value, Mapping):
            return {self._hide(k, tokens): self._hide(v, tokens) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide(item, tokens) for item in value]
        return value


def plain_tokenizer(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """One that knows no added token, and does not normalise."""
    plain = tokenizers.Tokenizer(backend.model)
    plain.pre_tokenizer = backend.pre_tokenizer
    return plain


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")


def _restored(stand_in: re.Match[str]) -> str:
    return bytes.fromhex(stand_in[1]).decode()


def _in_pieces(backend: tokenizers.Tokenizer, texts: list[str], added: list[int]) -> Iterator[int]:
    for index, text in enumerate(texts):
        for piece in pieces_of(text):
            yield from _encode(backend, [piece])[0]
        yield from added[index : index + 1]


def _encode(backend: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    """The batch call lets other threads run. A short text would wait longer to get the GIL back
    than it takes to encode."""
    try:
        if sum(map(len, texts)) <= _SHORT_TEXT:
            return [backend.encode(text, add_special_tokens=False).ids for text in texts]
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
    except (TypeError, UnicodeEncodeError):
        raise OrtgdnError("the prompt is not valid Unicode: give it as UTF-8") from None
