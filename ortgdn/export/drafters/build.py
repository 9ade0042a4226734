"""The drafters' graphs for one export."""

from pathlib import Path

import onnx_ir as ir

from ortgdn.errors import OrtgdnError
from ortgdn.export.blocks.vocabulary import Tables, Vocabulary
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.drafters import dflash_config, mtp
from ortgdn.export.drafters.dflash import DFlash
from ortgdn.export.drafters.packed import PackedGraph
from ortgdn.export.families.family import Family
from ortgdn.export.families.qwen import Qwen
from ortgdn.export.graph import Graph
from ortgdn.folder import HEAD_FILES


class Drafters:
    def __init__(self, *, keep_mtp: bool, dflash: Path | None) -> None:
        self._keep_mtp, self._dflash = keep_mtp, dflash
        self.models: dict[str, ir.Model] = {}
        """By file name."""

    def build(self, target: Graph, family: Family, checkpoint: Checkpoint, tables: Tables) -> None:
        if self._keep_mtp and isinstance(family, Qwen) and mtp.has_head(checkpoint):
            graph = PackedGraph(target)
            try:
                with checkpoint.uncounted():
                    mtp.build_head(graph, family, checkpoint, Vocabulary(graph, *tables))
                self._add("mtp", target, graph)
                family.notes.append("kept the multi-token prediction head, for --draft mtp")
            except OrtgdnError as error:  # the model itself is no worse for it
                family.notes.append(f"the multi-token prediction head does not fit: {error}")
        if self._dflash:
            config = dflash_config.read_config(self._dflash, family.config, family.notes)
            weights = Checkpoint(self._dflash)
            drafter = DFlash(config, weights, family.config.hidden_size)
            context, block = PackedGraph(target), PackedGraph(target)
            drafter.build_context(context)
            drafter.build_block(block, Vocabulary(block, *tables))
            family.notes += weights.finish({})
            self._add("dflash", target, context, block)

    def _add(self, kind: str, target: Graph, *graphs: PackedGraph) -> None:
        for index, (name, graph) in enumerate(zip(HEAD_FILES[kind], graphs, strict=True)):
            graph.borrow(target, *graphs[:index])
            self.models[name] = graph.model
