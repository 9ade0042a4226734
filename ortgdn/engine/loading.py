"""From a folder to a session of its step graph."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ortgdn import modelfile
from ortgdn.arguments import require_choice
from ortgdn.engine.drafting.head_graphs import HeadGraphs
from ortgdn.engine.drafting.heads import Head
from ortgdn.engine.execution.device import Backend
from ortgdn.engine.execution.session import Session
from ortgdn.errors import OrtgdnError
from ortgdn.folder import GENAI_CONFIG, ModelFolder
from ortgdn.fusions.packing.embedding import join_embedding
from ortgdn.fusions.packing.spec import StepSpec
from ortgdn.fusions.packing.step import PackingPass, PackingResult
from ortgdn.runtime import Device, require_cuda

LOGS = {"cpu": False, "cuda": True}
"""Whether recurrent states keep a log even without a drafter. A CPU writes a state nearly for free
as it reads it, so there a log gains only by sparing the commit."""


def choose_device(folder: ModelFolder, wanted: Device | None) -> Device:
    if wanted is not None:
        require_choice("device", wanted, Device)
    if wanted == "cuda":
        require_cuda()
    if wanted and folder.device not in (None, wanted):
        raise OrtgdnError(
            f"{folder.path} was exported for {folder.device}, not {wanted}: "
            f"export it again with --device {wanted}"
        )
    return wanted or folder.device or folder.provider


@dataclass(frozen=True)
class LoadedModel:
    session: Session
    spec: StepSpec
    """With the head's pools."""
    head: Head | None = None


def load(
    folder: ModelFolder, device: Backend, *, head: str | None, threads: int | None, **packing: Any
) -> LoadedModel:
    """`head` is a key of `HEAD_FILES`, and `packing` has the options of `PackingPass`."""
    model = modelfile.load(folder.model)  # refuses damaged files and escaping paths
    if folder.embedding:
        try:
            join_embedding(model, modelfile.load(folder.embedding))
        except OrtgdnError as error:
            problem = f"the engine cannot run the embedding {folder.embedding}: {error}"
            raise OrtgdnError(problem) from error
    if head is None:
        spec = pack(model, folder, device=device.name, **packing)
        return LoadedModel(Session(model, device, threads, spec.host_weights), spec)
    graphs = HeadGraphs(folder, head, model, device)
    spec = pack(model, folder, device=device.name, taps=graphs.taps, **packing)
    spec = dataclasses.replace(spec, pools=(*spec.pools, *graphs.pools(spec.block_size)))
    session = graphs.session(model, threads, spec.host_weights)
    return LoadedModel(session, spec, graphs.head(spec.taps, threads))


def pack(model: ir.Model, folder: ModelFolder, **options: Any) -> StepSpec:
    """Make `model` the step graph, and hold it against what its folder says."""
    options.setdefault("logs", LOGS[options["device"]])
    packing = PackingPass(context=folder.context_length, **options)
    states = (re.match(r"past\w*\.(\d+)\.", str(value.name)) for value in model.graph.inputs)
    layers = len({state[1] for state in states if state})
    try:
        result = packing(model)
    except OrtgdnError as error:
        raise OrtgdnError(f"the engine cannot run {folder.model}: {error}") from error
    assert isinstance(result, PackingResult)
    spec = result.spec
    if spec.vocab_size != folder.vocab_size:
        found, stated = f"{spec.vocab_size} logits", f"a vocabulary of {folder.vocab_size}"
    elif layers != folder.layers:
        found, stated = f"{layers} layers", str(folder.layers)
    elif spec.positions and spec.positions < folder.context_length:
        found, stated = f"{spec.positions} positions", f"a context of {folder.context_length}"
    else:
        return spec
    raise OrtgdnError(
        f"{folder.model} has {found}, and disagrees with its {GENAI_CONFIG}, which gives {stated}: "
        "export it again"
    )
