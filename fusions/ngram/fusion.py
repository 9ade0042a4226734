"""The pass that makes `NGramEmbedding` and `NGramMixer` nodes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from ortgdn.fusions.base import REFUSALS, Finding, FusionPass
from ortgdn.fusions.ngram.lookup import LookupSite
from ortgdn.fusions.ngram.mixer import MixerSite
from ortgdn.fusions.ngram.stock import EMBEDDING, GATE, HASH, MIXER, Lookup, Mixer
from ortgdn.graph.builder import Builder
from ortgdn.graph.dtypes import FLOAT
from ortgdn.graph.editing import discard, insert, redirect, sweep
from ortgdn.graph.flow import nested
from ortgdn.graph.functions import Fallback, attach_fallback
from ortgdn.graph.matching import op_name
from ortgdn.schemas import CONTRIB_DOMAIN

_SITES: Mapping[str, tuple[str, type[LookupSite | MixerSite]]] = {
    HASH: (EMBEDDING, LookupSite),
    GATE: (MIXER, MixerSite),
}


class NGramPass(FusionPass):
    """Replaces the two halves of an n-gram block, each with one node.

    1. `NGramHashMapping` with `reset_on_eos`, and the gather of its rows: from a float table, from
       `GatherBlockQuantized`'s uint8 codes, or from codes with a codebook as the exporter has them.
    2. `EngramGate`, the `CausalConvWithState` of its normalised value in either layout, and the sum
       of both with the streams that were the gate's query.

    Each keeps its state as the graph had it. One without a state is declined.
    """

    def rewrite(self, model: ir.Model) -> Iterator[Finding]:
        nodes, replaced = list(nested(model.graph)), list[ir.Value]()
        for node in list(model.graph):
            subject = node.outputs[0].name or ""
            if (name := op_name(node)) in (EMBEDDING, MIXER):
                yield Finding(rewrite=str(name), subject=subject, status="already fused")
            if node.domain != CONTRIB_DOMAIN or node.op_type not in _SITES:
                continue
            (name, read), build = _SITES[node.op_type], Builder(f"{subject}/fused")
            try:
                site = read(node, build)
            except REFUSALS as error:
                discard(build.nodes)
                yield Finding(rewrite=name, subject=subject).decline(error)
                continue
            fused = _write(name, site.half, build, model)
            for output in fused.outputs:
                output.dtype = site.dtype if isinstance(site, MixerSite) else FLOAT
            replacements = site.replacements(*fused.outputs)
            insert(build, node)
            for old, new in replacements.items():
                new.shape = old.shape
                redirect(old, new)
            replaced += replacements
            yield Finding(rewrite=name, subject=subject)
        sweep(model, replaced, nodes)


def _write(name: str, half: Lookup | Mixer, build: Builder, model: ir.Model) -> ir.Node:
    inputs = {port: x for port, x in vars(half).items() if isinstance(x, ir.Value)}
    node = build.library_node(name, inputs, 2, **half.attributes())
    body = Fallback("ngram", name, inputs, "past_ids")  # only a lookup leaves inputs out
    given: dict[str, Any] = body.given
    outputs = replace(half, **given).write(body)
    attach_fallback(model, [node], body.function(outputs, node.attributes, model.opset_imports[""]))
    return node
