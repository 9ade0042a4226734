"""Print a table of quality against size, as in performance.md.

With the folder of llama.cpp's programs and `pip install gguf`, its formats are scored too: their
weights are dequantised into a checkpoint, which runs in fp32.
"""

import argparse
import tempfile
from pathlib import Path

import llama_family  # noqa: F401  # adds itself to the families

import ortgdn
from ortgdn.evaluate import evaluate
from ortgdn.export.source import locate_source

CONTEXT = 256
CALIBRATED = {"quantize": "int4", "recipe": "calibrated"}
OTHERS = [
    {"quantize": "int8"},
    *({"quantize": "int4", "block_size": size} for size in (32, 64, 128)),
    {"quantize": "int4", "recipe": "plain", "dtype": "fp16"},
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", help="a folder or a Hugging Face id")
parser.add_argument("text", type=Path, help="the text to predict")
parser.add_argument("--train", type=Path, help="another, for the importance matrix")
parser.add_argument("--all", action="store_true", help="also our other recipes, and --train's text")
parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER")
parser.add_argument("--kinds", nargs="+", default=["Q4_K_M", "Q4_K_S", "--pure Q4_K", "Q4_0"])
args = parser.parse_args()

with tempfile.TemporaryDirectory() as name:
    source, scratch = locate_source(args.checkpoint, None, None, None).base, Path(name)
    exact = ortgdn.export(source, scratch / "exact", device="cpu", check=False).folder

    def row(label, checkpoint, bits=None, **choices):
        report = ortgdn.export(checkpoint, scratch / "small", device="cpu", check=False, **choices)
        result = evaluate(report.folder, args.text, exact, context=CONTEXT)
        figures = f"{result.perplexity:.2f} | {result.kl:.4f} | {result.top1:.1%}"
        print(f"| {label} | {bits or report.bits_per_weight:.2f} | {figures} |", flush=True)

    print("| Weights | Bits a weight | Perplexity | KL | Same top token |\n|---|---|---|---|---|")
    print(f"| fp32 | 32.00 | {evaluate(exact, args.text, context=CONTEXT).perplexity:.2f} | | |")
    ours = [{"quantize": "int4"}, CALIBRATED]
    ours += [CALIBRATED | {"calibration": args.train}] if args.train and args.all else []
    for choices in ours + OTHERS * args.all:
        flags = " ".join(f"--{key.replace('_', '-')} {choices[key]}" for key in choices)
        row(f"`{flags}`", source, **choices)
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
