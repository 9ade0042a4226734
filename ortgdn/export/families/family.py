"""What distinguishes one family of checkpoints from another."""

from collections.abc import Callable
from dataclasses import dataclass

from ortgdn.export.matrix import Matrix
from ortgdn.fusions.layer import Geometry

WeightReader = Callable[[str, int], Matrix]
"""Gives a linear-attention layer's input projection, by its name and its number of rows."""


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    projections: Callable[[WeightReader, Geometry], tuple[Matrix, Matrix]]
    """A linear-attention layer's input weights: the rows of q, k, v and z, and those of b and a."""
    has_experts: bool
