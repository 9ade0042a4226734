"""One prompt on its way to a completion."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ortgdn.generate.sampling import Sampling

FinishReason = Literal["stop", "length"]


@dataclass(eq=False)
class Request:
    index: int
    tokens: list[int]
    """The prompt and what has been generated."""
    limit: int
    """The most that `tokens` may grow to."""
    stop_tokens: Set[int]
    sampling: Sampling
    random: np.random.Generator
    """The request's own, so that its neighbours do not change what it samples."""
    draft_tokens: int
    """The most tokens to draft for its next step."""
    finish_reason: FinishReason | None = None

    @property
    def remaining(self) -> int:
        return self.limit - len(self.tokens)

    def extend(self, tokens: Sequence[int]) -> list[int]:
        """Append `tokens` until the request finishes. Returns those that it took."""
        start = len(self.tokens)
        for token in tokens:
            self.tokens.append(token)
            if token in self.stop_tokens or not self.remaining:
                self.finish_reason = "stop" if token in self.stop_tokens else "length"
                break
        return self.tokens[start:]
