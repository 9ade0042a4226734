"""onnxruntime-genai generates from an exported folder, unchanged."""

import json
import subprocess
import sys

import pytest

import ortgdn
from support.checkpoints import edit_json, greedy_cases
from support.decoders import needs_genai

pytestmark = needs_genai

# In a process of its own, since it loads a second copy of the runtime.
SCRIPT = """
import json, pathlib, sys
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
assert not maps.exists() or "libortgdn" in maps.read_text()
print(json.dumps(results))
"""


def genai_tokens(folder, batches, count):
    command = [sys.executable, "-c", SCRIPT, folder, str(count), json.dumps(batches)]
    return json.loads(subprocess.check_output(command))


@pytest.mark.parametrize("choices", [{}, {"logits": "all"}, {"draft_tokens": 7}], ids=str)
def test_trained_model_alone_and_in_a_padded_batch(test_data, tmp_path, choices):
    ortgdn.export(test_data / "checkpoints/trained_target", tmp_path / "a", device="cpu", **choices)
    moved = (tmp_path / "a").rename(tmp_path / "moved")
    cases = greedy_cases(test_data)
    prompts, expected = [case["prompt"] for case in cases], [case["tokens"] for case in cases]
    batches = [*([prompt] for prompt in prompts), prompts]
    assert genai_tokens(moved, batches, len(expected[0])) == expected * 2


def test_random_model_matches_our_generator(checkpoint, tmp_path):
    edit_json(checkpoint / "tokenizer_config.json", tokenizer_class="Qwen3_5Tokenizer")
    ortgdn.export(checkpoint, tmp_path / "onnx", device="cpu")
    expected = ortgdn.Generator(tmp_path / "onnx").generate("hello", max_new_tokens=12).results[0]
    assert genai_tokens(tmp_path / "onnx", [["hello"]], 12) == [expected.tokens]
