"""Run an existing onnxruntime-genai CPU model on the library's kernels, leaving its graph as it is.

    python examples/speed_up_genai.py MODEL_FOLDER

The library takes over the model's CausalConvWithState, GatedDeltaNet and GatedRMSNorm nodes. A
graph that uses LinearAttention gains more if `ortgdn fuse` rewrites it first.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import onnxruntime_genai as og

import ortgdn


def generate(config: og.Config, label: str) -> list[int]:
    model, prompt = og.Model(config), list(range(10, 250))
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=len(prompt) + 16, do_sample=False)
    generator = og.Generator(model, params)
    start = time.perf_counter()
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    print(f"{label}: {(time.perf_counter() - start) * 1e3:.1f} ms")
    return generator.get_sequence(0)[len(prompt) :].tolist()


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", help="from onnxruntime-genai's builder")
args = parser.parse_args()
folder, library = Path(args.folder), Path(ortgdn.library_path())
stock = generate(og.Config(str(folder)), "stock")

# onnxruntime-genai looks for the library in the model's folder. To keep the change, put the same
# two session options in genai_config.json.
shutil.copyfile(library, folder / library.name)
options = {"custom_ops_library": library.name, "ortgdn.cpu_only": "1"}
config = og.Config(str(folder))
config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
assert generate(config, "ortgdn") == stock
print("Both gave", stock)
