"""What a drafter needs to sample its guesses."""

import numpy as np

from ortgdn.engine.sampling import Draft, Sampling
from ortgdn.reference.elementwise import Array

__all__ = ["Draft", "Sampling", "draw"]


def draw(weights: Array, random: np.random.Generator) -> int:
    """A token, with probability in proportion to its weight."""
    candidates = np.flatnonzero(weights > 0)
    return int(random.choice(candidates, p=weights[candidates] / weights[candidates].sum()))
