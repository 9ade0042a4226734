"""The weights that llama.cpp's formats stand for, as checkpoints that `ortgdn export` reads."""

import json
import shutil
import subprocess
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  # lets NumPy read bf16
import numpy as np
from safetensors.numpy import load_file, save_file

from ortgdn.export.families import read_family


class LlamaCpp:
    """`source` is a Llama or a dense, text-only Qwen3.5 in one file, with a byte-level BPE."""

    def __init__(self, source: Path, programs: Path, folder: Path, context: int) -> None:
        self.source, self.programs, self.folder, self.context = source, programs, folder, context
        self.family = read_family(source)
        self.is_llama = self.family.model_type == "llama"
        tensors = load_file(source / "model.safetensors")
        self.tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
        self.names = self.write(folder / "f32.gguf")

    def run(self, program: str, *arguments: object) -> str:
        command = [self.programs / program, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, check=True, capture_output=True)
        return (done.stdout + done.stderr).decode(errors="replace")

    def learn(self, text: Path) -> float:
        """Make the importance matrix. Gives the perplexity on `text`, to check the GGUF by."""
        log = self.run("llama-imatrix", "-m", "f32.gguf", "-f", text, "-c", self.context)
        return float(log.partition("PPL = ")[2].split()[0])

    def checkpoint(self, kind: str, importance: bool) -> tuple[Path, float]:
        """The folder that a GGUF file of this kind stands for, and its bits a weight."""
        *flags, kind = kind.split()
        flags += ["--imatrix", "imatrix.gguf"] * importance
        self.run("llama-quantize", *flags, "f32.gguf", "small.gguf", kind)
        stored, tensors = gguf.GGUFReader(self.folder / "small.gguf").tensors, dict(self.tensors)
        for tensor in stored:
            if tensor.tensor_type != gguf.GGMLQuantizationType.F32:
                name = self.names[tensor.name]
                axis, order = self.order(name, tensors[name].shape)
                weights = gguf.dequantize(tensor.data, tensor.tensor_type)
                tensors[name] = weights.take(np.argsort(order), axis)
        folder = self.folder / "dequantised"
        shutil.copytree(self.source, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        return folder, 8 * sum(t.n_bytes for t in stored) / sum(t.n_elements for t in stored)

    def order(self, name: str, shape: tuple[int, ...]) -> tuple[int, np.ndarray]:
        """An axis of a tensor, and the order in which llama.cpp keeps it."""
        config, sizes, axis = (
            self.family.config,
            self.family.config.geometry,
            int("out_proj" in name),
        )
        order = np.arange(shape[axis])
        if self.is_llama and ("q_proj" in name or "k_proj" in name):  # it rotates neighbours
            order = order.reshape(-1, 2, config.head_size // 2).swapaxes(1, 2).ravel()
        elif "linear_attn" in name and "norm" not in name:  # value heads take key heads in turn
            values = order[-sizes.value_channels :]
            by_key = values.reshape(sizes.key_heads, sizes.value_heads // sizes.key_heads, -1)
            values[:] = by_key.swapaxes(0, 1).flatten()
        return axis, order

    def write(self, file: Path) -> dict[str, str]:
        """Gives the checkpoint's name for each tensor's name in the file."""
        architecture = gguf.MODEL_ARCH.LLAMA if self.is_llama else gguf.MODEL_ARCH.QWEN35
        writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[architecture])
        self.describe_model(writer)
        self.describe_tokenizer(writer)
        known, names = gguf.get_tensor_name_map(architecture, self.family.config.layers), {}
        for name, tensor in self.tensors.items():
            axis, order = self.order(name, tensor.shape)
            tensor = tensor.take(order, axis).squeeze()
            if name.endswith("A_log"):
                tensor = -np.exp(tensor)
            elif "norm" in name and "linear_attn" not in name and not self.is_llama:
                tensor = tensor + 1
            spelt = known.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
            writer.add_tensor(spelt, tensor)
            names[spelt] = name
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return names

    def describe_model(self, writer: gguf.GGUFWriter) -> None:
        config, text = self.family.config, self.family.text
        rope = text.values.get("rope_parameters", text.values)
        writer.add_block_count(config.layers)
        writer.add_context_length(self.context)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(text.integer("intermediate_size"))
        writer.add_head_count(config.heads)
        writer.add_head_count_kv(config.kv_heads)
        writer.add_key_length(config.head_size)
        writer.add_value_length(config.head_size)
        writer.add_layer_norm_rms_eps(text.number("rms_norm_eps"))
        writer.add_rope_dimension_count(2 * len(config.rotary.frequencies))
        writer.add_rope_freq_base(float(rope["rope_theta"]))
        if not self.is_llama:
            writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
            writer.add_ssm_conv_kernel(config.geometry.conv_width)
            writer.add_ssm_inner_size(config.geometry.value_channels)
            writer.add_ssm_state_size(config.geometry.key_size)
            writer.add_ssm_time_step_rank(config.geometry.value_heads)
            writer.add_ssm_group_count(config.geometry.key_heads)

    def describe_tokenizer(self, writer: gguf.GGUFWriter) -> None:
        model = json.loads((self.source / "tokenizer.json").read_text(encoding="utf-8"))["model"]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm" if self.is_llama else "gpt-2")
        writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
        writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])
        writer.add_bos_token_id(self.family.text.values["bos_token_id"])
        writer.add_eos_token_id(self.family.text.values["eos_token_id"])
        writer.add_add_bos_token(False)
