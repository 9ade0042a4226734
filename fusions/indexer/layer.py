"""An indexer, whoever wrote it, and its `BlockIndexer` node."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ortgdn.fusions.attention.layer import INDEXER, Sections
from ortgdn.graph.builder import Builder

PACKED_PLANES = 2
"""The second axis of a paged cache."""


@dataclass(frozen=True)
class Indexer:
    """The op's attributes."""

    num_heads: int
    head_size: int
    compress_ratio: int
    token_budget: int
    epsilon: float
    sections: Sections

    @property
    def capacity(self) -> int:
        """The most keys that a token sees."""
        return self.token_budget + self.compress_ratio - 1

    def attributes(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "sections"}
        return own | self.sections.attributes()

    def write(self, build: Builder, inputs: Mapping[str, ir.Value]) -> ir.Node:
        """`inputs` go by their names in the schema."""
        node = build.library_node(INDEXER, inputs, 2, **self.attributes())
        node.outputs[0].dtype = ir.DataType.INT32
        return node
