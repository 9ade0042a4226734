"""A checkpoint's weights as matrices, whatever their format, with its adapter merged in."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.export.checkpoint import floats, integers
from ortgdn.export.checkpoint.lora import Adapter
from ortgdn.export.checkpoint.quantization import read_quantization
from ortgdn.export.checkpoint.shards import FP8_TYPES, SINGLE_FILE, overshadowed_shard, read_shards
from ortgdn.export.checkpoint.tables import Table, read_table
from ortgdn.export.matrix import LazyMatrix

_ACTIVATION_SCALES = (
    r".*([._](input|output|activation|[qkv])_(global_)?(scale|zero_point)|_proj\.[kv]_bias)$"
)
_BOOKKEEPING = r".*\.(weight_shape|inv_freq)$"


class Checkpoint:
    """Tensors are named without their prefix: `layers.0.mlp.up_proj.weight`."""

    def __init__(self, folder: Path, adapter: Path | None = None) -> None:
        self._quantization = read_quantization(folder)
        self._tensors = read_shards(folder)
        self._unread_shard = overshadowed_shard(folder)
        self._adapter = Adapter(adapter) if adapter else None
        self._stored: dict[tuple[str, tuple[int, ...]], LazyMatrix] = {}
        self._dequantised: set[str] = set()
        self.integer_count = 0
        """How many of the weights that were read are a release's integers."""
        self.fp8_count = 0
        """How many are its FP8 codes, with scales that the ops take."""
        self.rounds_activations = self._quantization.fp8_activations
        scales = (n for n in self._tensors.unread if n.endswith((".scales", ".weight_scale")))
        self.has_fp16_scales = any(self._tensors[name].dtype == "F16" for name in scales)

    def __contains__(self, name: str) -> bool:
        return self._spelling(name) is not None

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """What is read inside is not the decoder's, so the notes on that leave it out."""
        counts = self.integer_count, self.fp8_count
        try:
            yield
        finally:
            self.integer_count, self.fp8_count = counts

    def rows(self, name: str) -> int | None:
        """The length of a tensor's first axis, unless the tensor is missing or packed."""
        if self._adapter and (saved := self._adapter.replacement(name)):
            return math.prod(self._adapter.tensors[saved].shape[:1])
        return math.prod(self._tensors[name].shape[:1]) if name in self._tensors else None

    def matrix(self, name: str, *shape: int, tied_to: str | None = None) -> LazyMatrix:
        """The tensor of that name and shape, with its leading axes merged.

        If the checkpoint lacks it, the tensor `tied_to` stands in, as it was before any adapter.
        """
        adapter = self._adapter
        if adapter and (saved := adapter.replacement(name)):
            self._tensors.unread.discard(name)
            adapter.changed.add(name)
            base = adapter.tensors.use(saved, shape).matrix()
        else:
            key = (tied_to if tied_to and name not in self and tied_to in self else name), shape
            base = self._stored[key] = self._stored.get(key) or self._read(*key)
        return adapter.merged(name, base) if adapter else base

    def experts(self, name: str, count: int, base: LazyMatrix) -> LazyMatrix:
        """`base`, which has the rows of all experts, with an adapter's update of `name`."""
        return self._adapter.merged_experts(name, base, count) if self._adapter else base

    def array(self, name: str, *shape: int) -> Array:
        """A small tensor, whole and as float32."""
        return self.matrix(name, *shape).whole().reshape(shape)

    def integers(self, name: str, count: int) -> Array:
        """A short list of int64."""
        return self._tensors.use(name, (count,), ["I64"]).table().flatten()

    def table(self, name: str, columns: int) -> Table:
        return read_table(self._tensors, name, columns, self.matrix)

    def finish(self, skipped: Mapping[str, str]) -> list[str]:
        """Notes on what was read. `skipped` describes the prefixes that are not the language model.

        Any other tensor that the graph has no use for means that the graph is not this model.
        """
        tensors, adapter = self._tensors, self._adapter
        notes = [f"skipped {part}" for prefix, part in skipped.items() if tensors.drop(prefix)]
        notes += [f"dequantised the {kind} weights" for kind in sorted(self._dequantised)]
        if self._unread_shard:
            notes.append(
                f"read {SINGLE_FILE}, as transformers does, and not the indexed shards such as "
                f"{self._unread_shard.name}: remove it if they are the newer weights"
            )
        tensors.drop(_BOOKKEEPING)
        if tensors.drop(_ACTIVATION_SCALES):
            notes.append("ignored the release's activation and KV cache scales")
        if tensors.unread:
            name, method = tensors[min(tensors.unread)].name, self._quantization.method
            if method and any(word in name for word in ("scale", "zero", "quant")):
                raise OrtgdnError(
                    f"{name} belongs to a {method} layout that ortgdn does not read: "
                    "export the unquantised checkpoint"
                )
            if "lora_" in name:
                raise _unmerged_lora(name)
            raise tensors.mismatch(f"has no place for {name}")
        if adapter:
            adapter.tensors.drop("|".join(skipped) or "$")
            adapter.refuse_unread()
            count = len(adapter.changed)
            notes.append(f"merged the LoRA adapter in {adapter.folder} into {count} tensors")
        return notes

    def _spelling(self, name: str) -> str | None:
        """The name of the tensor that holds the codes of `name`, or its values."""
        names = (name, f"{name}_packed", f"{name.removesuffix('.weight')}.qweight")
        return next(filter(self._tensors.__contains__, names), None)

    def _read(self, name: str, shape: tuple[int, ...]) -> LazyMatrix:
        tensors, module = self._tensors, name.removesuffix(".weight")
        if (wrapped := f"{module}.base_layer.weight") in tensors:
            raise _unmerged_lora(tensors[wrapped].name)
        stored = tensors[self._spelling(name) or name]
        if stored.dtype in FP8_TYPES:
            matrix = floats.read_fp8(tensors, name, shape, self._quantization)
            if matrix.fp8:
                self.fp8_count += math.prod(shape)
            else:
                self._dequantised.add("FP8")
            return matrix
        if stored.dtype == "U8" and f"{name}_scale" in tensors:
            self._dequantised.add("FP4")
            return floats.read_fp4(tensors, name, shape)
        if stored.dtype in ("I8", "I32") and len(shape) == 2:
            self.integer_count += math.prod(shape)
            if stored.name.endswith(".qweight"):
                return self._read_qweight(module, *shape)
            if f"{name}_scale" in tensors:
                return integers.read_compressed(tensors, name, *shape)
        return tensors.use(self._spelling(name) or name, shape).matrix()

    def _read_qweight(self, module: str, rows: int, columns: int) -> LazyMatrix:
        tensors, packing = self._tensors, self._quantization.packing
        if packing is None:
            raise tensors.mismatch(
                f"names neither GPTQ nor AWQ, one of which wrote {module}.qweight"
            )
        # Some writers add a bias to every layer.
        if (bias := f"{module}.bias") in tensors and tensors.use(bias).matrix().whole().any():
            raise tensors.mismatch(f"has no place for {tensors[bias].name}")
        if packing == "awq":
            return integers.read_awq(tensors, module, rows, columns)
        return integers.read_gptq(tensors, module, rows, columns, packing)


def _unmerged_lora(name: str) -> OrtgdnError:
    return OrtgdnError(
        f"{name} shows that the model was saved with its LoRA adapter unmerged: "
        "save it after PEFT's merge_and_unload(), or save the adapter alone"
    )
