"""Qwen3.5 and its successors, dense and MoE: four flat input projections."""

from ortgdn.export.families.family import Family, WeightReader
from ortgdn.export.matrix import Matrix, stack
from ortgdn.fusions.layer import Geometry


def _projections(read: WeightReader, geometry: Geometry) -> tuple[Matrix, Matrix]:
    qkv = read("in_proj_qkv", geometry.conv_channels)
    z = read("in_proj_z", geometry.value_channels)
    b = read("in_proj_b", geometry.value_heads)
    a = read("in_proj_a", geometry.value_heads)
    return stack([qkv, z]), stack([b, a])


DENSE = Family(("qwen3_5", "qwen3_5_text"), _projections, has_experts=False)
MOE = Family(("qwen3_5_moe", "qwen3_5_moe_text"), _projections, has_experts=True)
