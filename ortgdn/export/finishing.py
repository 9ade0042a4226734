"""From the decoder's plain graph to the one that is saved."""

import onnx_ir as ir

from ortgdn import passes, schemas
from ortgdn.errors import OrtgdnError
from ortgdn.export.options import ExportOptions
from ortgdn.graph.dtypes import FLOAT

_BFLOAT16_ARITHMETIC = 3
_CUDA_EXPERT_MULTIPLE = 64


def finish(model: ir.Model, options: ExportOptions, release_rounds: bool) -> list[str]:
    """Fuse it, and say what its products may round. Returns notes.

    `release_rounds` tells whether the checkpoint's config asks for FP8 activations.
    """
    notes = []
    passes.pipeline(ops=options.ops, device=options.device)(model)
    if options.device == "cpu" and options.dtype == "bf16":
        _allow_bfloat16(model)
    if options.fp8_activations and not _allow_fp8(model):
        raise OrtgdnError(
            "fp8_activations needs FP8 weights in the library's ops: export an FP8 release, or "
            "give --quantize fp8, and leave out --ops contrib"
        )
    as_released = options.fp8_activations is None and release_rounds
    if as_released and _allow_fp8(model) and options.device == "cuda":
        notes.append(
            "prompts may round activations to FP8, as the release's config asks: "
            "--no-fp8-activations turns that off"
        )
    if options.device == "cuda":
        _refuse_what_cuda_cannot_run(model)
    return notes


def _allow_bfloat16(model: ir.Model) -> None:
    """Let products round their inputs to the weights' type, which nearly doubles prefill speed."""
    for node in model.graph:
        op = schemas.op_of(node.domain, node.op_type)
        takes = op and any(attribute.name == "accuracy_level" for attribute in op.attributes)
        if takes and "accuracy_level" not in node.attributes:
            node.attributes.add(ir.AttrInt64("accuracy_level", _BFLOAT16_ARITHMETIC))


def _allow_fp8(model: ir.Model) -> bool:
    """Let the products with FP8 weights round their inputs. Returns whether there are any."""
    nodes = [node for node in model.graph if "fp8_scales" in node.attributes]
    for node in nodes:
        node.attributes.add(ir.AttrInt64("fp8_activations", 1))
    return bool(nodes)


def _refuse_what_cuda_cannot_run(model: ir.Model) -> None:
    """The limits of the CUDA provider's `QMoE`, where the passes have left one."""
    for node in model.graph:
        if node.op_type == "QMoE":
            codes, scales = node.inputs[2:4]
            assert codes is not None and codes.shape is not None and scales is not None  # noqa: PT018
            width = codes.shape.numpy()[1] // 2
            if width % _CUDA_EXPERT_MULTIPLE:
                raise OrtgdnError(
                    f"CUDA's QMoE needs an expert width that is a multiple of "
                    f"{_CUDA_EXPERT_MULTIPLE}, not {width}: export without quantisation"
                )
            if scales.dtype == FLOAT:
                raise OrtgdnError("CUDA's QMoE has no fp32 kernel: use --dtype fp16 or bf16")
