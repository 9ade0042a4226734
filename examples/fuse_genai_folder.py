"""Fuse an onnxruntime-genai model's folder, and time both folders there on the same prompt.

python examples/fuse_genai_folder.py IN_DIR OUT_DIR
"""

import argparse
import statistics
import time

import onnxruntime_genai as og

import ortgdn

PROMPT, NEW_TOKENS, TURNS = list(range(10, 138)), 32, 5


def generate(model: og.Model) -> tuple[list[int], float, float]:
    """The greedy tokens, and the milliseconds of the prefill and of a decode step."""
    params, length = og.GeneratorParams(model), len(PROMPT) + NEW_TOKENS
    params.set_search_options(min_length=length, max_length=length, do_sample=False)
    generator = og.Generator(model, params)
    start = time.perf_counter()
    generator.append_tokens(PROMPT)
    generator.generate_next_token()
    prefilled = time.perf_counter()
    while not generator.is_done():
        generator.generate_next_token()
    step = (time.perf_counter() - prefilled) / (NEW_TOKENS - 1)
    return generator.get_sequence(0)[len(PROMPT) :].tolist(), (prefilled - start) * 1e3, step * 1e3


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("source", help="from onnxruntime-genai's builder")
parser.add_argument("target", help="the folder to write")
args = parser.parse_args()
source, target = args.source, args.target
ortgdn.fuse(source, target)
models = [og.Model(source), og.Model(target)]
turns = [[generate(model) for model in models] for _ in range(TURNS)]
for label, runs in zip(("source", "fused"), zip(*turns, strict=True), strict=True):
    prefill, step = (statistics.median(run[i] for run in runs) for i in (1, 2))
    print(f"{label}: prefill {prefill:.1f} ms, decode {step:.2f} ms a token")
same = sum(a == b for a, b in zip(turns[0][0][0], turns[0][1][0], strict=True))
print(f"{same} of {NEW_TOKENS} tokens are the same")
