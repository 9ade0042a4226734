"""`ortgdn bench`: its options, and which benchmark they choose."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ortgdn.bench import ops
from ortgdn.bench.geometries import RANDOM_MODELS
from ortgdn.cli.bench.models import bench_model, bench_tower
from ortgdn.cli.bench.single_ops import bench_ops
from ortgdn.cli.output import JsonFlag, remark
from ortgdn.errors import OrtgdnError
from ortgdn.export.options import Dtype, Quantize
from ortgdn.runtime import Device, default_device

_Work = StrEnum("_Work", ops.WORKS)  # type: ignore[misc]  # typer wants an enum in a list


def command(
    device: Annotated[Device | None, typer.Option(help="Default: CUDA if it works.")] = None,
    work: Annotated[list[_Work] | None, typer.Option(help="Time only these.")] = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="Batch x tokens, as 1x2048; 8x8c7 also captures 7.")
    ] = None,
    value_heads: Annotated[int, typer.Option(min=16, help="A multiple of 16.")] = 48,
    dtype: Annotated[
        Dtype | None,
        typer.Option(help="Default: bf16 on CUDA, fp32 on the CPU."),
    ] = None,
    threads: Annotated[int, typer.Option(min=0, help="CPU threads; 0 is one a core.")] = 0,
    errors: Annotated[
        bool, typer.Option("--errors", help="Measure the recurrence's error against float64.")
    ] = False,
    model: Annotated[
        str | None,
        typer.Option(
            help="Time a whole model instead: its folder, or for random weights one of "
            f"{', '.join(RANDOM_MODELS)}."
        ),
    ] = None,
    quantize: Annotated[Quantize | None, typer.Option(help="For random weights.")] = None,
    layers: Annotated[
        int | None, typer.Option(min=1, help="For random weights: only so many layers.")
    ] = None,
    lanes: Annotated[
        list[int] | None, typer.Option(min=1, help="With --model, requests that decode at once.")
    ] = None,
    mixed: Annotated[
        list[int] | None,
        typer.Option(min=1, help="With --model, time a mixed load too, on so many lanes."),
    ] = None,
    prompt_tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, help="With --model, prompts to time. Decoding follows the shortest."),
    ] = None,
    draft: Annotated[
        list[str] | None,
        typer.Option(help="With --model, time generation too: none, or as in `generate`."),
    ] = None,
    draft_tokens: Annotated[
        int | None, typer.Option(help="With --draft, the most a round.")
    ] = None,
    fixed_drafts: Annotated[
        bool, typer.Option("--fixed-drafts", help="With --draft, always draft that many.")
    ] = False,
    new_tokens: Annotated[
        int, typer.Option(min=0, help="With --draft, for each prompt; 0 times only the rounds.")
    ] = 128,
    image: Annotated[
        list[str] | None,
        typer.Option(help="With --model, time only its vision tower, on an image like 1024x1024."),
    ] = None,
    stock: Annotated[
        bool, typer.Option("--stock", help="With --model, leave the library out.")
    ] = False,
    against: Annotated[
        Path | None,
        typer.Option(
            help="With --model, any decoder to take turns with, on stock kernels. "
            "Both run in plain sessions."
        ),
    ] = None,
    genai: Annotated[
        bool, typer.Option("--genai", help="With --model, run in onnxruntime-genai.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Time the library beside stock ONNX Runtime and any installed peers."""
    device, prompts = device or default_device(), prompt_tokens or ()
    if model is None:
        if image:
            raise OrtgdnError("--image times a model's vision tower: give --model too")
        if against or genai:
            raise OrtgdnError("--against and --genai are for a whole model: give --model too")
        if stock or draft or lanes or mixed or prompts or quantize or layers:
            remark("note: without --model, the options for a whole model do nothing")
        bench_ops(device, work, shape, value_heads, dtype, threads, errors, as_json)
        return
    if image:
        if against or genai or stock or draft or lanes or mixed or prompts or quantize:
            remark("note: with --image, the options for the language model do nothing")
        bench_tower(model, image, device, dtype, layers, threads or None, as_json)
        return
    bench_model(
        model,
        device,
        dtype=dtype,
        quantize=quantize,
        layers=layers,
        prompts=prompts,
        lanes=lanes or (),
        mixed=mixed or (),
        drafters=[None if name == "none" else name for name in draft or ()],
        draft_tokens=draft_tokens,
        fixed_drafts=fixed_drafts,
        new_tokens=new_tokens,
        stock=stock,
        against=against,
        genai=genai,
        threads=threads or None,
        as_json=as_json,
    )
