"""The drafter protocol and the built-in drafters."""

from ortgdn.engine.drafting.drafters import Drafter, ModelDrafter, NgramDrafter

__all__ = ["Drafter", "ModelDrafter", "NgramDrafter"]
