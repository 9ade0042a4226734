"""Print the table of quality against size in performance.md.

    python benchmarks/quality_table.py CHECKPOINT TEXT [LLAMA_QUANTIZE]

CHECKPOINT is a dense, text-only Qwen3.5 in one file. With the path of llama.cpp's `llama-quantize`
and `pip install gguf`, its formats are scored too: their weights are dequantised into a checkpoint,
which runs in fp32.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import ortgdn
from ortgdn.evaluate import evaluate
from ortgdn.export.families import read_family

CONTEXT = 256
OURS = [
    {"quantize": "int8"},
    {"quantize": "int4"},
    *({"quantize": "int4", "block_size": size} for size in (32, 64, 128)),
    {"quantize": "int4", "recipe": "plain", "dtype": "fp16"},
]
THEIRS = ["Q4_K_M", "Q4_K_S", "--pure Q4_K", "Q4_0", "--pure Q4_0"]


def write_gguf(source, tensors, file):
    """Enough of a model for llama-quantize to choose each tensor's type. Returns their names."""
    import gguf

    family = read_family(source)
    config, writer = family.config, gguf.GGUFWriter(file, "qwen35")
    writer.add_block_count(config.layers)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(family.text.integer("intermediate_size"))
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(config.geometry.conv_width)
    writer.add_ssm_inner_size(config.geometry.value_channels)
    writer.add_ssm_state_size(config.geometry.key_size)
    writer.add_ssm_time_step_rank(config.geometry.value_heads)
    writer.add_ssm_group_count(config.geometry.key_heads)
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, config.layers)
    names = {}
    for name, tensor in tensors.items():
        spelt = known.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
        writer.add_tensor(spelt, tensor.squeeze())
        names[spelt] = name
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return names


def through_llama_cpp(source, program, kind, folder):
    """Writes the checkpoint that a GGUF file of this kind stands for; returns its bits a weight."""
    import gguf

    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    tensors = {n: t.astype(np.float32) for n, t in load_file(source / "model.safetensors").items()}
    names = write_gguf(source, tensors, folder / "f32.gguf")
    *flags, kind = kind.split()
    command = [program, *flags, folder / "f32.gguf", folder / "small.gguf", kind]
    subprocess.run(command, check=True, capture_output=True)
    stored = gguf.GGUFReader(folder / "small.gguf").tensors
    for tensor in stored:
        name = names[tensor.name]
        tensors[name] = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(
            tensors[name].shape
        )
    save_file(tensors, folder / "model.safetensors")
    return 8 * sum(t.n_bytes for t in stored) / sum(t.n_elements for t in stored)


def main(source, text, program=None):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        exact = ortgdn.export(source, scratch / "exact", device="cpu").folder

        def row(label, folder, bits):
            result = evaluate(folder, text, exact, context=CONTEXT)
            figures = f"{bits:.2f} | {result.perplexity:.2f} | {result.kl:.4f} | {result.top1:.1%}"
            print(f"| {label} | {figures} |", flush=True)

        print(
            "| Weights | Bits a weight | Perplexity | KL | Same top token |\n|---|---|---|---|---|"
        )
        row("fp32", exact, 32)
        for choices in OURS:
            report = ortgdn.export(source, scratch / "ours", device="cpu", **choices)
            flags = " ".join(f"--{key.replace('_', '-')} {choices[key]}" for key in choices)
            row(f"`{flags}`", report.folder, report.bits_per_weight)
        for kind in THEIRS if program else []:
            bits = through_llama_cpp(Path(source), program, kind, scratch / kind)
            report = ortgdn.export(scratch / kind, scratch / "theirs", device="cpu")
            row(f"llama.cpp `{kind}`", report.folder, bits)


if __name__ == "__main__":
    main(*sys.argv[1:])
