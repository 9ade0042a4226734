"""The pass that makes `NGramEmbedding` and `NGramMixer` nodes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.fusions.base import DeclinedError, Finding, FusionPass
from ortgdn.fusions.ngram.lookup import LookupSite
from ortgdn.fusions.ngram.mixer import MixerSite
from ortgdn.fusions.ngram.stock import EMBEDDING, GATE, HASH, MIXER, Lookup, Mixer
from ortgdn.graph.builder import Builder
from ortgdn.graph.dtypes import FLOAT
from ortgdn.graph.editing import discard, insert, redirect, sweep
from ortgdn.graph.flow import nested
from ortgdn.graph.functions import attach_fallback, mention
from ortgdn.graph.matching import op_name
from ortgdn.schemas import CONTRIB_DOMAIN, DOMAIN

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
            except (DeclinedError, LookupError, TypeError, ValueError) as error:
                discard(build.nodes)
                reason = str(error) if isinstance(error, DeclinedError) else "it is malformed"
                yield Finding(rewrite=name, subject=subject, status="declined", reason=reason)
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
    inputs = [getattr(half, port.name, None) for port in schemas.ops()[name].inputs]
    node = build.node(name, *inputs, outputs=2, domain=DOMAIN, **half.attributes())
    attach_fallback(model, [node], _fallback(node, half, model.opset_imports[""]))
    return node


def _fallback(node: ir.Node, half: Lookup | Mixer, opset: int) -> ir.Function:
    ports, build = schemas.ops()[node.op_type].inputs[: len(node.inputs)], Builder("ngram")
    parameters = [ir.Value(name=port.name) for port in ports]
    given: dict[str, Any] = {
        port.name: parameter
        for port, parameter, value in zip(ports, parameters, node.inputs, strict=True)
        if value
    }
    if absent := [parameter for parameter in parameters if parameter.name not in given]:
        given["past_ids"] = mention(build, given["past_ids"], absent)
    outputs = replace(half, **given).write(build)
    graph = ir.Graph(
        parameters, outputs, nodes=build.nodes, opset_imports={"": opset, CONTRIB_DOMAIN: 1}
    )
    declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in node.attributes]
    return ir.Function(DOMAIN, node.op_type, graph=graph, attributes=declared)
