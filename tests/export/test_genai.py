"""onnxruntime-genai generates from an exported folder, unchanged."""

import pytest

import ortgdn
from support.checkpoints import edit_json, greedy_cases
from support.genai import genai_tokens, needs_genai

pytestmark = needs_genai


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
