"""The supported checkpoints. A new family is one module here and one entry below."""

from ortgdn.export.families import qwen3_5, qwen3_next
from ortgdn.export.families.family import Family

__all__ = ["FAMILIES", "Family"]

FAMILIES = {
    model_type: family
    for family in (qwen3_5.DENSE, qwen3_5.MOE, qwen3_next.NEXT)
    for model_type in family.model_types
}
