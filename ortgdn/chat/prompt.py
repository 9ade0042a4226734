"""From messages to tokens, such that only the template can write a control token.

Before the template sees a text, each control token in it is replaced by a stand-in that nobody can
guess. The rendered prompt is cut at the tokens that remain, and the pieces between them are
restored and encoded by a tokenizer that knows no added token.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers

from ortgdn.errors import OrtgdnError
from ortgdn.tokenizer import Messages, Tokenizer

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_TRUSTED_ROLES = ("system", "assistant")
"""These may write tags such as `<think>`, though no special token."""
_CHARACTERS_A_TOKEN = 8
"""More than ordinary text has."""


class PromptTooLongError(OrtgdnError):
    pass


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    reasoning: bool = False
    """Whether the template has opened the reply's reasoning."""


class Prompter:
    def __init__(self, tokenizer: Tokenizer, context_length: int) -> None:
        self._tokenizer, self._context_length = tokenizer, context_length
        backend = tokenizer.backend
        self._plain = tokenizers.Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        added = backend.get_added_tokens_decoder()
        self._ids = {token.content: index for index, token in added.items()}
        special = [token.content for token in added.values() if token.special]
        tags = [text for text in self._ids if text.startswith("<")]
        self._added = _any_of(self._ids)
        # Without the last character, which a template might supply.
        self._special = _any_of(text[:-1] or text for text in special)
        self._control = _any_of(text[:-1] or text for text in special + tags)
        self._mark = f"\ue000{secrets.token_hex(8)}"
        self._stand_in = re.compile(f"{self._mark}([0-9a-f]+)\ue000")

    def chat(self, messages: Messages, **variables: Any) -> Prompt:
        """`variables` are those of `Tokenizer.render`."""
        hidden = [
            self._hide(m, self._special if m["role"] in _TRUSTED_ROLES else self._control)
            for m in messages
        ]
        text = self._tokenizer.render(hidden, **self._hide(variables, self._control))
        reasoning = text.rstrip().endswith("<think>")
        if self._mark not in text:
            return Prompt(self.encode(text), reasoning)
        pieces = self._added.split(text)
        texts = [self._stand_in.sub(_restored, piece) for piece in pieces[::2]]
        self._require_room("".join(texts))
        tokens, *rest = _encode(self._plain, texts)
        for added, following in zip(pieces[1::2], rest, strict=True):
            tokens += [self._ids[added], *following]
        return Prompt(self.fitting(tokens), reasoning)

    def encode(self, text: str) -> list[int]:
        """Of raw text, in which control tokens count."""
        self._require_room(text)
        return self.fitting(_encode(self._tokenizer.backend, [text])[0])

    def fitting(self, tokens: list[int]) -> list[int]:
        if len(tokens) >= self._context_length:
            raise self._too_long(str(len(tokens)))
        return tokens

    def effort(self, effort: str) -> dict[str, Any]:
        """The variables for OpenAI's `reasoning_effort`: the nearest that the template names."""
        quoted = re.findall(r"""(?<=['"])\w+(?=['"])""", self._tokenizer.template or "")
        if effort == "none":
            off = {"reasoning_effort": "off"} if "off" in quoted else {}
            return {"enable_thinking": False, **off}
        wanted = _EFFORTS.index(effort)
        named = [i for i, name in enumerate(_EFFORTS) if name in quoted]
        nearest = min(reversed(named), key=lambda i: abs(i - wanted), default=wanted)
        return {"enable_thinking": True, "reasoning_effort": _EFFORTS[nearest]}

    def _require_room(self, text: str) -> None:
        """Refuse a huge text by its start, rather than spend seconds on all of it."""
        enough = _CHARACTERS_A_TOKEN * self._context_length
        if len(text) > 2 * enough:
            [start] = _encode(self._tokenizer.backend, [text[:enough]])
            if len(start) > 1.1 * self._context_length:
                raise self._too_long(f"over {self._context_length}")

    def _too_long(self, count: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"the prompt has {count} tokens, which leaves no room in the context length "
            f"of {self._context_length}: shorten it"
        )

    def _hide(self, value: Any, tokens: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return tokens.sub(lambda found: f"{self._mark}{found[0].encode().hex()}\ue000", value)
        if isinstance(value, Mapping):
            return {self._hide(k, tokens): self._hide(v, tokens) for k, v in value.items()}
        if isinstance(value, list):
            return [self._hide(item, tokens) for item in value]
        return value


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")


def _restored(stand_in: re.Match[str]) -> str:
    return bytes.fromhex(stand_in[1]).decode()


def _encode(backend: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    """The batch call is the one that lets other threads run."""
    try:
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
    except (TypeError, UnicodeEncodeError) as error:
        raise OrtgdnError("the prompt is not valid Unicode: give it as UTF-8") from error
