"""Tokens and their log probabilities, as OpenAI's APIs spell them."""

from collections.abc import Sequence
from typing import Any

from ortgdn.chat.masks import Guide
from ortgdn.engine.request import Logprob

_LEAST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


class Vocabulary(Guide):
    def text(self, token: int) -> str:
        """A token that is part of a character is spelled by its bytes."""
        try:
            return self.tokens[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.tokens[token])

    def characters(self, token: int) -> int:
        """How many it starts."""
        return sum(byte >> 6 != 2 for byte in self.tokens[token])

    def likeliest(self, logprob: Logprob) -> dict[str, float]:
        """As Completions lists them, with the token itself."""
        pairs = (*logprob.alternatives, (logprob.token, logprob.logprob))
        return {self.text(token): finite(value) for token, value in pairs}

    def described(self, logprobs: Sequence[Logprob]) -> list[dict[str, Any]]:
        """As Chat Completions lists them."""
        return [
            self._entry(each.token, each.logprob)
            | {"top_logprobs": [self._entry(*other) for other in each.alternatives]}
            for each in logprobs
        ]

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self.text(token),
            "logprob": finite(logprob),
            "bytes": list(self.tokens[token]),
        }


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)
