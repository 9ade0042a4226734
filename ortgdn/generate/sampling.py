"""How a request chooses its tokens. The device does the choosing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ortgdn.arguments import require_integer, require_number, require_type
from ortgdn.arrays import Array
from ortgdn.schemas import MOST_ALTERNATIVES

_LARGEST = 1e30
"""Leaves float32 room."""


@dataclass(frozen=True)
class Draft:
    """Guesses at a sequence's next tokens."""

    tokens: list[int] = field(default_factory=list)
    distributions: list[Array] = field(default_factory=list)
    """What each token was sampled from. Empty if they were not chosen at random."""


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy. The filters apply in the order `top_k`, `top_p`, `min_p`."""

    temperature: float = 0.0
    top_k: int = 0
    """0 is all."""
    top_p: float = 1.0
    seed: int | None = None
    min_p: float = 0.0
    presence_penalty: float = 0.0
    """Taken from the logit of each token that the reply holds."""
    frequency_penalty: float = 0.0
    """The same, for each time that it occurs."""
    repetition_penalty: float = 1.0
    """Divides the logit of each token in the prompt or the reply, or multiplies a negative one."""
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    """Report each token's log probability, and that of so many of the likeliest."""

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, 0, math.inf)
        require_integer("top_k", self.top_k, 0)
        require_number("top_p", self.top_p, 0, 1, above=True)
        require_number("min_p", self.min_p, 0, 1)
        require_number("presence_penalty", self.presence_penalty, -_LARGEST, _LARGEST)
        require_number("frequency_penalty", self.frequency_penalty, -_LARGEST, _LARGEST)
        require_number("repetition_penalty", self.repetition_penalty, 1 / _LARGEST, _LARGEST)
        if self.seed is not None:
            require_integer("seed", self.seed, 0)
        if self.logprobs is not None:
            require_integer("logprobs", self.logprobs, 0, MOST_ALTERNATIVES)
        if self.logit_bias is not None:
            require_type(
                "logit_bias", self.logit_bias, Mapping, "a mapping from token id to number"
            )
            for bias in self.logit_bias.values():
                if not (isinstance(bias, float) and bias == -math.inf):
                    require_number("a logit_bias", bias, -_LARGEST, _LARGEST)

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @property
    def penalises(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)
