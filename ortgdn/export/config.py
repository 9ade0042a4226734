"""What every family tells of its model, for the graph's interface and the folder's settings."""

from dataclasses import dataclass

from ortgdn.export.rotary import Rotary
from ortgdn.fusions.layer import Geometry


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    layers: int
    attention_layers: tuple[int, ...]
    tied: bool
    geometry: Geometry
    heads: int
    kv_heads: int
    head_size: int
    rotary: Rotary
    streams: int = 1

    @property
    def residual_size(self) -> int:
        return self.streams * self.hidden_size
