"""The frame of the passes that rewrite `GatedDeltaMixer` nodes one by one."""

import abc
from collections.abc import Iterator
from typing import ClassVar

import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError, Finding, FusionPass
from ortgdn.fusions.layer.mixer import LAYER_NUMBER, is_mixer
from ortgdn.fusions.layer.replace import Site
from ortgdn.graph.editing import sweep
from ortgdn.graph.flow import nested
from ortgdn.runtime import Device


class MixerPass(FusionPass):
    makes: ClassVar[str]

    def __init__(self, *, device: Device = "cpu") -> None:
        self.device = device

    @abc.abstractmethod
    def would_change(self, site: Site) -> bool: ...

    @abc.abstractmethod
    def change(self, site: Site, model: ir.Model, number: int) -> ir.Value:
        """Replace layer `number` and return its new output, or raise `DeclinedError`."""

    def rewrite(self, model: ir.Model) -> Iterator[Finding]:
        nodes = list(nested(model.graph))
        replaced: list[ir.Value] = []
        for count, node in enumerate(filter(is_mixer, nodes)):
            number = node.meta.get(LAYER_NUMBER, count)
            finding = Finding(rewrite=self.makes, subject=f"layer {number}")
            try:
                site = Site.of_mixer(node)
                if not self.would_change(site):
                    finding.status = "already fused"
                elif new := self.change(site, model, number).producer():
                    new.meta[LAYER_NUMBER] = number
                    replaced += [exit.value for exit in site.exits]
            except DeclinedError as error:
                finding.decline(error)
            yield finding
        sweep(model, replaced, nodes)
