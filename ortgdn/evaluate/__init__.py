"""How well a model predicts a text, and how far it strays from another model."""

from ortgdn.evaluate.score import Evaluation, evaluate

__all__ = ["Evaluation", "evaluate"]
