"""Generating with onnxruntime-genai."""

import importlib.util
import json
import subprocess
import sys

import pytest

needs_genai = pytest.mark.skipif(
    importlib.util.find_spec("onnxruntime_genai") is None,
    reason="needs `pip install --no-deps onnxruntime-genai`",
)


# In a process of its own, since it loads a second copy of the runtime.
SCRIPT = """
import ctypes, json, pathlib, sys
import onnxruntime_genai as og

folder, count, batches = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
model = og.Model(folder)
tokenizer, results = og.Tokenizer(model), []
for prompts in batches:
    ids = tokenizer.encode_batch(prompts)
    params = og.GeneratorParams(model)
    params.set_search_options(batch_size=len(prompts), max_length=ids.shape()[1] + count)
    generator = og.Generator(model, params)
    generator.append_tokens(ids)
    while not generator.is_done():
        generator.generate_next_token()
    results += [generator.get_sequence(i)[ids.shape()[1]:].tolist() for i in range(len(prompts))]
maps = pathlib.Path("/proc/self/maps")
assert sys.platform != "win32" or ctypes.windll.kernel32.GetModuleHandleW("libortgdn.dll")
assert sys.platform != "linux" or "libortgdn" in maps.read_text()
print(json.dumps(results))
"""


def genai_tokens(folder, batches, count):
    command = [sys.executable, "-c", SCRIPT, folder, str(count), json.dumps(batches)]
    return json.loads(subprocess.check_output(command))
