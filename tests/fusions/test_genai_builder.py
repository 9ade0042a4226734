"""Folders that onnxruntime-genai's builder writes here and now, which need no recorded data."""

import subprocess
import sys

import ortgdn
from ortgdn.export.synthetic import write_byte_tokenizer
from support.checkpoints import transformers_logits, transformers_model
from support.fusing import statuses
from support.genai import needs_genai


@needs_genai
def test_its_folder_fuses_and_gives_transformers_tokens(tmp_path):
    rotation = {"rope_type": "default", "mrope_section": [3, 3, 2], "mrope_interleaved": True}
    model = transformers_model("nested", rope_parameters=rotation)
    checkpoint = tmp_path / "checkpoint"
    model.save_pretrained(checkpoint)
    write_byte_tokenizer(checkpoint)
    arguments = "-i checkpoint -o built -p fp32 -e cpu --extra_options hf_token=false"
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", *arguments.split()]
    subprocess.run([*builder, "exclude_embeds=false"], cwd=tmp_path, check=True)

    assert statuses(ortgdn.fuse(tmp_path / "built", tmp_path / "fused")) == ["fused"] * 3
    assert ortgdn.compare(tmp_path / "built", tmp_path / "fused").passed
    prompt = [*range(40, 60)]
    for name in ("built", "fused"):
        generator = ortgdn.Generator(tmp_path / name, threads=1)
        [result] = generator.generate(prompt, max_new_tokens=8, stop_tokens=()).results
        logits = transformers_logits(model, [prompt + result.tokens])[0, len(prompt) - 1 : -1]
        assert result.tokens == logits.argmax(1).tolist()
