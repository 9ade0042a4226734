"""What an export can be asked for, and what it reports."""

import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

import onnx_ir as ir

from ortgdn.errors import OrtgdnError
from ortgdn.folder import MOST_DRAFT_TOKENS
from ortgdn.runtime import Device, default_device
from ortgdn.schemas import Ops

Dtype = Literal["fp32", "fp16", "bf16"]
Quantize = Literal["int4", "int8", "fp8"]
Logits = Literal["last", "all"]
RecipeName = Literal["searched", "calibrated", "plain"]
BLOCK_SIZES = (32, 64, 128)
_ELEMENT_TYPES = {
    "fp32": ir.DataType.FLOAT,
    "fp16": ir.DataType.FLOAT16,
    "bf16": ir.DataType.BFLOAT16,
}


class ExportChoices(TypedDict, total=False):
    """The keyword arguments of `export`. One that is absent or None takes its default."""

    device: Device | None
    dtype: Dtype | None
    quantize: Quantize | None
    logits: Logits
    draft_tokens: int
    ops: Ops
    recipe: RecipeName | None
    block_size: int | None
    genai_images: bool
    fp8_activations: bool | None


@dataclass(frozen=True)
class ExportOptions:
    device: Device = "cpu"
    dtype: Dtype = "fp32"
    quantize: Quantize | None = None
    logits: Logits = "last"
    draft_tokens: int = 0
    ops: Ops = "mixer"
    recipe: RecipeName = "searched"
    block_size: int | None = None
    """None leaves it to the recipe."""
    genai_images: bool = False
    """Whether the decoder takes embeddings, as onnxruntime-genai needs it to for images."""
    fp8_activations: bool | None = None
    """Whether FP8 matrices may round their inputs to FP8. None leaves it to the release."""

    def __post_init__(self) -> None:
        allowed: dict[str, tuple[object, ...]] = {
            "device": typing.get_args(Device),
            "dtype": typing.get_args(Dtype),
            "quantize": (*typing.get_args(Quantize), None),
            "logits": typing.get_args(Logits),
            "draft_tokens": tuple(range(MOST_DRAFT_TOKENS + 1)),
            "ops": typing.get_args(Ops),
            "recipe": typing.get_args(RecipeName),
            "block_size": (*BLOCK_SIZES, None),
            "fp8_activations": (True, False, None),
        }
        for name, values in allowed.items():
            value = getattr(self, name)
            # 3.0 and True equal integers, but can be neither a size nor one in the manifest.
            is_count = name in ("draft_tokens", "block_size") and value is not None
            if value not in values or (is_count and type(value) is not int):
                raise OrtgdnError(f"{name} is {value!r}: use one of {', '.join(map(str, values))}")
        if self.block_size and not self.quantize:
            raise OrtgdnError("block_size applies to quantisation: give --quantize too")
        if self.recipe == "calibrated" and self.quantize != "int4":
            raise OrtgdnError("the calibrated recipe rounds to 4 bits: give --quantize int4")

    @property
    def element_type(self) -> ir.DataType:
        return _ELEMENT_TYPES[self.dtype]

    @classmethod
    def resolve(cls, choices: ExportChoices, cuda_dtype: Dtype = "bf16") -> "ExportOptions":
        """Fill in the defaults that suit this machine."""
        given: dict[str, Any] = {key: value for key, value in choices.items() if value is not None}
        device = given.pop("device", None) or default_device()
        given.setdefault("dtype", cuda_dtype if device == "cuda" else "fp32")
        return cls(device=device, **given)


@dataclass(frozen=True)
class ExportReport:
    folder: Path
    model_type: str
    options: ExportOptions
    nodes: int
    weight_bytes: int
    seconds: float
    check_error: float | None
    """The self-check's relative logit difference, or None if it did not run."""
    notes: list[str]
    bits_per_weight: float
    """Of all weights as stored, with their scales and zero points."""
