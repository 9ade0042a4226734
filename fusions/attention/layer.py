"""An attention layer, whoever wrote it, and its `GatedAttention` node."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.graph.builder import Builder

ATTENTION = "GatedAttention"
INDEXER = "BlockIndexer"
"""The op that makes its `selection`."""
MOST_IN_A_SECTION = schemas.ops()[ATTENTION].most("mrope_height")
MROPE_LAYOUTS = ("sectioned", "interleaved")
"""In the order of the stock `mrope_layout`."""
_SECTIONS = "ortgdn.mrope"


@dataclass(frozen=True)
class Heads:
    """Where the heads of a query, key, value or gate lie in each token's row of `source`."""

    source: ir.Value
    column: int = 0
    stride: int = 0
    """From one head to the next; 0 means the head size."""
    width: int | None = None
    """Of the row."""
    gain: ir.Value | None = None
    """Of the RMS norm on each head. The op takes it as float."""


@dataclass(frozen=True)
class Sections:
    """Which rotary frequencies follow an image's height and width: the op's `mrope_` attributes."""

    layout: str = "sectioned"
    height: int = 0
    width: int = 0

    def attributes(self) -> dict[str, Any]:
        return {f"mrope_{name}": value for name, value in asdict(self).items()}

    def note_on(self, node: ir.Node) -> None:
        """Keep them with a stock node that takes no positions, and so has no such attributes."""
        if self.height or self.width:
            node.metadata_props[_SECTIONS] = json.dumps(asdict(self))

    @classmethod
    def noted_on(cls, node: ir.Node) -> "Sections":
        return cls(**json.loads(node.metadata_props.get(_SECTIONS, "{}")))


@dataclass(frozen=True)
class Rotation:
    cos: ir.Value
    sin: ir.Value
    sections: Sections = field(default_factory=Sections)
    position_ids: ir.Value | None = None
    """Without them, a token's position is its cache row."""
    three_axes: bool = False
    """Whether `position_ids` has the leading axis of time, height and width."""


@dataclass(frozen=True, kw_only=True)
class Attention:
    query: Heads | None
    key: Heads
    value: Heads
    gate: Heads | None = None
    heads: int
    kv_heads: int
    size: int
    epsilon: float = 1e-6
    scale: float = 0.0
    rotation: Rotation | None = None
    selection: ir.Value | None = None
    state: Mapping[str, ir.Value]
    """The caches and the inputs that index them, by their names in the schema."""

    def parts(self) -> dict[str, Heads]:
        named = {name: getattr(self, name) for name in ("query", "key", "value", "gate")}
        return {name: part for name, part in named.items() if part}

    def inputs(self) -> dict[str, ir.Value]:
        inputs: dict[str, ir.Value | None] = {**self.state, "selection": self.selection}
        for name, part in self.parts().items():
            inputs |= {name: part.source, f"{name}_gain": part.gain}
        if turn := self.rotation:
            inputs |= {"cos": turn.cos, "sin": turn.sin, "position_ids": turn.position_ids}
        return {name: value for name, value in inputs.items() if value}

    def attributes(self) -> dict[str, Any]:
        sections = self.rotation.sections if self.rotation else Sections()
        return {
            "num_heads": self.heads,
            "kv_num_heads": self.kv_heads,
            "head_size": self.size,
            "scale": self.scale,
            "epsilon": self.epsilon,
            "query_stride": self.query.stride if self.query else 0,
            **{f"{name}_column": part.column for name, part in self.parts().items()},
            **sections.attributes(),
        }

    def write(self, build: Builder, **attributes: Any) -> ir.Node:
        return build.library_node(ATTENTION, self.inputs(), 3, **attributes | self.attributes())
