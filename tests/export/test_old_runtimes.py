"""CPU exports on the installed runtime. `.ci/packages` runs this on older ones too."""

import numpy as np
import pytest

import ortgdn
from ortgdn import modelfile
from support.checkpoints import random_checkpoint, random_ids
from support.decoders import BareDecoder
from support.op_runner import needs_stock_ops

EXPERTS = {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
}


@pytest.mark.parametrize("changes", [{}, EXPERTS], ids=["dense", "moe"])
@pytest.mark.parametrize("choices", [{}, {"dtype": "bf16"}, {"quantize": "int4"}], ids=str)
def test_a_session_and_the_engine_agree(changes, choices, tmp_path):
    source = random_checkpoint(tmp_path / "checkpoint", **changes)
    folder = ortgdn.export(source, tmp_path / "onnx", device="cpu", **choices).folder
    decoder, prompts = BareDecoder(folder), random_ids(2, 12)
    generation = ortgdn.Generator(folder).generate(prompts.tolist(), max_new_tokens=1)
    chosen = [result.tokens[0] for result in generation.results]
    assert decoder.in_pieces(prompts, [7])[:, -1].argmax(axis=1).tolist() == chosen


@needs_stock_ops
def test_fusing_to_contrib_gives_attention_back_to_the_runtime(checkpoint, tmp_path):
    ours = ortgdn.export(checkpoint, tmp_path / "ours", device="cpu").folder
    ortgdn.fuse(ours, stock := tmp_path / "stock", ops="contrib")
    model = modelfile.load(stock)
    assert ({node.domain for node in model.graph}, model.functions) == ({"", "com.microsoft"}, {})
    expected, actual = (
        BareDecoder(folder, library=folder is ours).in_pieces(random_ids(2, 12), [7])
        for folder in (ours, stock)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    texts = [ortgdn.Generator(f).generate("Hi", max_new_tokens=4) for f in (ours, stock)]
    assert texts[0].results[0].tokens == texts[1].results[0].tokens
