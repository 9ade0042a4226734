"""`ortgdn export`."""

from pathlib import Path
from typing import Annotated

import typer

from ortgdn.cli.output import JsonFlag, print_json, say
from ortgdn.cli.progress import stage_bars, weights_bar
from ortgdn.export import export
from ortgdn.export.options import Dtype, Logits, Quantize, RecipeName
from ortgdn.runtime import Device
from ortgdn.schemas import Ops


def command(
    source: Annotated[
        str, typer.Argument(help="A checkpoint or LoRA adapter: a folder or a Hugging Face id.")
    ],
    out_dir: Annotated[Path, typer.Argument(help="The folder to write.")],
    dtype: Annotated[
        Dtype | None,
        typer.Option(help="Type of the weights.", show_default="bf16 on CUDA, or fp32"),
    ] = None,
    device: Annotated[
        Device | None, typer.Option(help="Where the model will run.", show_default="cuda if usable")
    ] = None,
    quantize: Annotated[Quantize | None, typer.Option(help="Quantise the weights.")] = None,
    recipe: Annotated[
        RecipeName, typer.Option(help="How to quantise; calibrated loses least, and takes longest.")
    ] = "searched",
    calibration: Annotated[
        Path | None,
        typer.Option(help="A text for --recipe calibrated.", show_default="the model's own"),
    ] = None,
    block_size: Annotated[
        int | None,
        typer.Option(help="Weights that share a scale: 32, 64 or 128.", show_default="by recipe"),
    ] = None,
    fp8_activations: Annotated[
        bool | None,
        typer.Option(
            help="Let FP8 weights round their inputs to FP8: quicker prompts on Hopper.",
            show_default="if the release asks",
        ),
    ] = None,
    logits: Annotated[Logits, typer.Option(help="The tokens that get logits.")] = "last",
    draft_tokens: Annotated[
        int, typer.Option(help="Draft tokens that one step can verify, from 0 to 7.")
    ] = 0,
    mtp: Annotated[
        bool, typer.Option(help="Keep the checkpoint's MTP head, for --draft mtp.")
    ] = True,
    vision: Annotated[
        bool, typer.Option(help="Keep the checkpoint's vision tower, for images and video.")
    ] = True,
    genai_images: Annotated[
        bool, typer.Option("--genai-images", help="Write what onnxruntime-genai needs for images.")
    ] = False,
    drafter: Annotated[
        str | None, typer.Option(help="Add a DFlash drafter: a folder or a Hugging Face id.")
    ] = None,
    ops: Annotated[Ops, typer.Option(help="The form of the linear-attention layers.")] = "mixer",
    base: Annotated[
        str | None, typer.Option(help="An adapter's base model, in place of the one it names.")
    ] = None,
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit on the hub.")
    ] = None,
    cache_dir: Annotated[Path | None, typer.Option(help="Where downloads are kept.")] = None,
    check: Annotated[bool, typer.Option(help="Run the model briefly before keeping it.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Export a Qwen hybrid checkpoint for ONNX Runtime and onnxruntime-genai."""
    with weights_bar() as show, stage_bars() as show_stage:
        report = export(
            source,
            out_dir,
            base=base,
            mtp=mtp,
            vision=vision,
            genai_images=genai_images,
            drafter=drafter,
            revision=revision,
            cache_dir=cache_dir,
            check=check,
            progress=show,
            calibration=calibration,
            calibration_progress=show_stage,
            device=device,
            dtype=dtype,
            quantize=quantize,
            recipe=recipe,
            block_size=block_size,
            fp8_activations=fp8_activations,
            logits=logits,
            draft_tokens=draft_tokens,
            ops=ops,
        )
    if as_json:
        print_json(report)
        return
    options = report.options
    lines = [
        f"Exported {report.model_type} to {report.folder} in {report.seconds:.1f} s: "
        f"{options.quantize or options.dtype} for {options.device}, {report.nodes} nodes, "
        f"{report.weight_bytes / 1e6:,.1f} MB, {report.bits_per_weight:.2f} bits a weight."
    ]
    if report.check_error is not None:
        lines.append(f"Self-check passed (relative logit difference {report.check_error:.1e}).")
    lines += [f"note: {note}" for note in report.notes]
    if options.quantize == "int4" and options.recipe == "searched":
        lines.append("note: --recipe calibrated loses less in the same size, but takes longer")
    say("\n".join(lines))
