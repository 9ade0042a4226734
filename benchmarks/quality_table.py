"""Print a table of quality against size, as in performance.md.

With the folder of llama.cpp's programs and `pip install gguf`, its formats are scored too: their
weights are dequantised into a checkpoint, which runs in fp32. So that any machine can
score it, stock ops stand in for Hopper's rounding of activations to FP8.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import llama_family  # noqa: F401  # adds itself to the families
import onnx_ir as ir

import ortgdn
from ortgdn.evaluate import evaluate
from ortgdn.export.source import locate_source
from ortgdn.graph import fp8
from ortgdn.graph.builder import Builder
from ortgdn.graph.dtypes import FLOAT
from ortgdn.graph.editing import insert

CONTEXT = 256
CALIBRATED = {"quantize": "int4", "recipe": "calibrated"}
OTHERS = [
    {"quantize": "int8"},
    *({"quantize": "int4", "block_size": size} for size in (32, 64, 128)),
    {"quantize": "int4", "recipe": "plain", "dtype": "fp16"},
]


def round_activations(file: Path) -> None:
    """Round the input of each FP8 product to FP8, with a scale for each 128 channels."""
    model = ir.load(file)
    for node in [node for node in model.graph if node.op_type == "FusedMatMul"]:
        weights = fp8.widened(node.inputs[1])
        if weights is None or weights.tiling.shape[1] % fp8.TILE:
            continue
        build, x = Builder(f"{node.name}/rounded"), node.inputs[0]
        groups, one = build.reshape(x, [-1, fp8.TILE]), build.constant(1, FLOAT)
        largest = build.op("ReduceMax", build.op("Abs", groups), build.constant([1]))
        scales = build.op("Div", largest, build.constant(448, FLOAT))
        codes = build.op("Cast", build.op("Div", groups, scales), to=int(fp8.FP8))
        rounded = build.op("Mul", build.op("DequantizeLinear", codes, one), scales)
        node.replace_input_with(0, build.op("Reshape", rounded, build.op("Shape", x)))
        insert(build, node)
    ir.save(model, file)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", help="a folder or a Hugging Face id")
parser.add_argument("text", type=Path, help="the text to predict")
parser.add_argument("--train", type=Path, help="another, for the importance matrix")
parser.add_argument("--all", action="store_true", help="also our other recipes, and --train's text")
parser.add_argument("--fp8", action="store_true", help="only FP8")
parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER")
parser.add_argument("--kinds", nargs="+", default=["Q4_K_M", "Q4_K_S", "--pure Q4_K", "Q4_0"])
args = parser.parse_args()

with tempfile.TemporaryDirectory() as name:
    source, scratch = locate_source(args.checkpoint, None, None, None).base, Path(name)
    exact = ortgdn.export(source, scratch / "exact", device="cpu", check=False).folder

    def row(
        label: str,
        checkpoint: Path,
        bits: float | None = None,
        rounded: bool = False,
        **choices: Any,
    ) -> None:
        report = ortgdn.export(checkpoint, scratch / "small", device="cpu", check=False, **choices)
        if rounded:
            round_activations(report.folder / "model.onnx")
        result = evaluate(report.folder, args.text, exact, context=CONTEXT)
        figures = f"{result.perplexity:.2f} | {result.kl:.4f} | {result.top1:.1%}"
        print(f"| {label} | {bits or report.bits_per_weight:.2f} | {figures} |", flush=True)

    print("| Weights | Bits a weight | Perplexity | KL | Same top token |\n|---|---|---|---|---|")
    print(f"| fp32 | 32.00 | {evaluate(exact, args.text, context=CONTEXT).perplexity:.2f} | | |")
    ours = [{"quantize": "int4"}, CALIBRATED]
    ours += [CALIBRATED | {"calibration": args.train}] if args.train and args.all else []
    for choices in [] if args.fp8 else ours + OTHERS * args.all:
        flags = " ".join(f"--{key.replace('_', '-')} {choices[key]}" for key in choices)
        row(f"`{flags}`", source, **choices)
    if args.fp8 or args.all:
        row("`--quantize fp8`", source, quantize="fp8")
        label = "`--quantize fp8 --fp8-activations`"
        row(label, source, rounded=True, quantize="fp8", ops="contrib")
    if args.llama_cpp:
        from llama_cpp_weights import LlamaCpp

        peer = LlamaCpp(source, args.llama_cpp.absolute(), scratch, CONTEXT)
        perplexity = peer.learn(args.train.absolute()) if args.train else None
        for kind in args.kinds:
            for importance in (False, True) if args.train else (False,):
                label = f"llama.cpp `{kind}`" + ", importance matrix" * importance
                row(label, *peer.checkpoint(kind, importance))
        if perplexity:
            print(f"\nllama.cpp's own perplexity on {args.train}, in fp32: {perplexity:.2f}")
