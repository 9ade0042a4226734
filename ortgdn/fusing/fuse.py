"""`fuse`: for a model in memory, a file or a folder."""

import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any, TypeVar, overload

import onnx
import onnx_ir as ir

from ortgdn import modelfile
from ortgdn.errors import OrtgdnError
from ortgdn.fusing.destination import Destination
from ortgdn.fusing.folders import find_decoder
from ortgdn.fusing.report import Report, fuse_in_place
from ortgdn.fusions.gated_delta_mixer.fusion import Progress
from ortgdn.fusions.pipeline import Options
from ortgdn.graph.collector import collector_paused
from ortgdn.modelfile.reading import from_proto
from ortgdn.runtime import Device
from ortgdn.schemas import Ops

_Model = TypeVar("_Model", onnx.ModelProto, ir.Model)
_Path = str | os.PathLike[str]


@overload
def fuse(model: _Model, **options: Any) -> _Model: ...
@overload
def fuse(model: _Path, **options: Any) -> ir.Model: ...
@overload
def fuse(model: _Path, target: _Path, **options: Any) -> Report: ...
def fuse(  # type: ignore[misc]
    model: onnx.ModelProto | ir.Model | _Path,
    target: _Path | None = None,
    *,
    ops: Ops = "mixer",
    device: Device = "cpu",
    products: bool = True,
    fold_qk_norm: bool = False,
    native_state: bool = False,
    capture: int = 0,
) -> onnx.ModelProto | ir.Model | Report:
    """Run every pass on a copy of `model`. The keywords are the fields of `Options`.

    A `ModelProto` or an `onnx_ir.Model` gives one of its kind. The path of a file or folder gives
    an `onnx_ir.Model` whose weights are still on disk; with a `target`, the result is written
    there as by `ortgdn fuse`, and the report is returned.

    Warns of each layer that is declined, and if there is none to fuse.
    """
    chosen = Options(
        ops=ops,
        device=device,
        products=products,
        fold_qk_norm=fold_qk_norm,
        native_state=native_state,
        capture=capture,
    )
    result: onnx.ModelProto | ir.Model | Report
    if target is not None:
        if isinstance(model, onnx.ModelProto | ir.Model):
            raise OrtgdnError("a target needs a path as the source: use `ortgdn.modelfile.save`")
        result = report = fuse_files(Path(model), Path(target), chosen)
    else:
        result, report = _fuse_copy(model, chosen)
    problems = [f"layer {x.index} is not fused: {x.reason}" for x in report.layers if x.reason]
    for problem in problems + report.notes:
        warnings.warn(problem, stacklevel=2)
    if target is not None:
        require_written(report, model)
    elif not report.layers:
        warnings.warn("the model has no gated delta net layer", stacklevel=2)
    return result


@collector_paused()
def _fuse_copy(
    model: onnx.ModelProto | ir.Model | _Path, options: Options
) -> tuple[onnx.ModelProto | ir.Model, Report]:
    if isinstance(model, ir.Model):
        copy = model.clone()
    elif isinstance(model, onnx.ModelProto):
        copy = from_proto(model)
    else:
        copy = modelfile.load(find_decoder(Path(model)))
    report = fuse_in_place(copy, options)
    return ir.serde.serialize_model(copy) if isinstance(model, onnx.ModelProto) else copy, report


@collector_paused()
def fuse_files(
    source: Path, target: Path, options: Options, progress: Progress | None = None
) -> Report:
    """Fuse a model file or a whole folder. Nothing is written unless some layer is fused."""
    decoder = find_decoder(source)
    model = modelfile.load(decoder)
    destination = Destination(source, decoder, model, target)
    report = fuse_in_place(model, options, progress)
    if report.count("declined") == len(report.layers):
        return report
    notes = destination.write(model, options.device)
    return dataclasses.replace(report, written=destination.model_file, notes=notes)


def require_written(report: Report, source: object) -> None:
    if report.written is None:
        found = "no layer that can be fused" if report.layers else "no gated delta net layer"
        raise OrtgdnError(f"{source} has {found}; nothing was written")
