"""Seeded, valid cases for `Projection` and `Experts`. Other keywords are the node's attributes."""

from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np
from onnx import numpy_helper

from ortgdn import schemas
from ortgdn.reference.matrices import matrices_of
from ortgdn.reference.norm import rms_norm
from support.op_case import Case

SWIGLU = {"norm": True, "activation": "swiglu"}
# Every count that a decode or verify kernel takes, and those where prefill's tiles begin and end.
ROW_COUNTS = [*range(34), 64, 100, 400]
# Rounding may swap two experts whose logits are closer than this.
_CLEAR_CHOICE = 0.05


class Form(NamedTuple):
    """How a matrix is stored. `dtype` is that of weights or scales, if not the activations'."""

    bits: int = 0
    block_size: int = 32
    zero_points: bool = False
    dtype: np.dtype | None = None
    fp8: str | None = None
    """What shares a scale, in an FP8 matrix."""

    def __str__(self):
        if self.fp8:
            return f"fp8_{self.fp8}"
        name = f"int{self.bits}b{self.block_size}" if self.bits else "dense"
        return name + "z" * self.zero_points + (f"_{self.dtype}" if self.dtype else "")


DENSE, INT4, INT8 = Form(), Form(4), Form(8)
QUANTISED = [Form(b, size, z) for b in (4, 8) for size in (32, 64, 128) for z in (False, True)]
FP8 = FP8_TENSOR, FP8_ROW, FP8_TILE = [Form(8, fp8=name) for name in ("tensor", "row", "tile")]


def _fp8_matrix(rng, name, layout, shape):
    """Codes of every value but NaN, and scales that differ from tile to tile."""
    *experts, rows, columns = shape
    codes = rng.integers(0, 127, shape, np.uint8) | rng.integers(0, 2, shape, np.uint8) << 7
    grid = {
        "tensor": (2 if name == "gate_up" else 1, 1),
        "row": (rows, 1),
        "tile": (rows // 128, columns // 128),
    }[layout]
    scales = rng.uniform(0.5, 1.5, (*experts, *grid)) / 100 / columns**0.5
    return {name: codes.view(ml_dtypes.float8_e4m3fn), f"{name}_scales": scales.astype(np.float32)}


def _fp8_scales(*forms):
    return next(({"fp8_scales": form.fp8} for form in forms if form and form.fp8), {})


def matrix(rng, name, form, dtype, *shape):
    """The inputs of a matrix `[rows..., columns]` that keeps activations near their size."""
    *rows, columns = shape
    dtype = form.dtype or dtype
    if form.fp8:
        return _fp8_matrix(rng, name, form.fp8, shape)
    if not form.bits:
        return {name: (rng.standard_normal(shape, np.float32) * columns**-0.5).astype(dtype)}
    blocks = columns // form.block_size
    row = [blocks, form.block_size * form.bits // 8] if len(rows) == 1 else [-1]
    codes = rng.integers(0, 256, (*rows, columns * form.bits // 8), np.uint8).reshape(*rows, *row)
    # ONNX Runtime's quantiser gives scales of either sign.
    scales = rng.uniform(0.5, 1.5, (*rows, blocks)) * rng.choice([-1, 1], (*rows, blocks))
    scales *= 3 / 2**form.bits / columns**0.5
    inputs = {name: codes, f"{name}_scales": scales.astype(dtype)}
    if form.zero_points:
        row_bytes = -(-blocks * form.bits // 8)
        inputs[f"{name}_zero_points"] = rng.integers(0, 256, (*rows, row_bytes), np.uint8)
    return inputs


def _activations(rng, dtype, tokens, columns, norm):
    """Tokens differ in size, so that one normalised with another's sum stands out."""
    x = rng.standard_normal((*tokens, columns), np.float32)
    if not norm:
        return {"input": x.astype(dtype)}
    x *= rng.uniform(0.25, 4, (*tokens, 1))
    return {"input": x.astype(dtype), "gain": rng.uniform(0.5, 1.5, columns).astype(dtype)}


def projection_case(
    dtype, tokens, columns, rows, form=DENSE, *, norm=False, residual=False, **attributes
):
    """`tokens` is a count or a shape. `rows` and `form` are lists for several matrices."""
    rng = np.random.default_rng(0)
    tokens = tokens if isinstance(tokens, tuple) else (tokens,)
    rows = rows if isinstance(rows, list) else [rows]
    forms = form if isinstance(form, list) else [form] * len(rows)
    inputs = _activations(rng, dtype, tokens, columns, norm)
    if residual:
        inputs["residual"] = rng.standard_normal((*tokens, rows[0]), np.float32).astype(dtype)
    for i, (count, each) in enumerate(zip(rows, forms, strict=True)):
        inputs |= matrix(rng, f"weight_{i}", each, dtype, count, columns)
    outputs = 1 if attributes.get("activation") == "swiglu" else len(rows)
    unnamed = tuple(f"output_{i}" for i in range(outputs, 4))
    return Case("Projection", inputs, _fp8_scales(*forms) | attributes, unnamed)


def experts_case(
    dtype,
    tokens,
    hidden=128,
    width=64,
    experts=8,
    form=DENSE,
    *,
    k=2,
    shared=(96,) * 2,
    shared_form=None,
    router_form=DENSE,
    norm=True,
    residual=True,
    **attributes,
):
    """`shared` has the rows of the shared expert's gate and up, of both as one, or nothing."""
    rng = np.random.default_rng(0)
    shape = (*tokens, hidden) if isinstance(tokens, tuple) else (tokens, hidden)
    count = int(np.prod(shape[:-1]))
    router = matrix(rng, "router", router_form, dtype, experts, hidden)
    inputs = _activations(rng, dtype, (8 * count + 64,), hidden, norm)
    x = rms_norm(inputs["input"], inputs.get("gain"), attributes.get("epsilon", 1e-6))
    logits = np.sort(matrices_of(list(router.values()), router_form.fp8 or "none")[0].times(x))
    clear = logits[:, -k] - logits[:, -k - 1] > _CLEAR_CHOICE if k < experts else slice(None)
    inputs["input"] = inputs["input"][clear][:count].reshape(shape)
    if residual:  # small, so that it hides no error of the experts
        inputs["residual"] = (rng.standard_normal(shape, np.float32) / 8).astype(dtype)
    inputs |= router | matrix(rng, "gate_up", form, dtype, experts, 2 * width, hidden)
    inputs |= matrix(rng, "down", form, dtype, experts, hidden, width)
    if shared:
        shared_form = shared_form or form
        inputs |= matrix(rng, "shared_router", router_form, dtype, 1, hidden)
        inputs |= matrix(rng, "shared_down", shared_form, dtype, hidden, sum(shared) // 2)
        for name, rows in zip(("shared_gate", "shared_up"), shared, strict=False):
            inputs |= matrix(rng, name, shared_form, dtype, rows, hidden)
    return Case(
        "Experts", inputs, {"k": k, **_fp8_scales(form, shared_form, router_form), **attributes}
    )


def stream_mix_case(
    dtype, tokens, size=64, rank=32, form=DENSE, *, count=4, write=True, inject=DENSE, **attributes
):
    """`inject` is that matrix's form, or None."""
    rng, width = np.random.default_rng(0), count * size
    tokens = tokens if isinstance(tokens, tuple) else (tokens,)
    streams = _activations(rng, dtype, (*tokens, count), size, norm=True)["input"]
    inputs = {
        "streams": streams.reshape(*tokens, width),
        "gain": rng.uniform(0.5, 1.5, width).astype(dtype),
    }
    if write:
        inputs["block_output"] = rng.standard_normal((*tokens, size)).astype(dtype)
        inputs["block_gate"] = rng.uniform(0, 2, (*tokens, count)).astype(dtype)
    inputs |= matrix(rng, "down", form, dtype, rank, width) | matrix(
        rng, "up", form, dtype, width, rank
    )
    if inject is not None:
        inputs |= matrix(rng, "inject", inject, dtype, count, width)
    usual = {
        "epsilon": 1e-6,
        "silu_alpha": 0.75,
        "reduction_scale": 0.25,
        "gate_div": 1.5,
        "gate_mul": 2.0,
    }
    unnamed = ("post_gate",) if inject is None else ()
    return Case("StreamMix", inputs, {"num_branches": count, **usual, **attributes}, unnamed)


def check_token_counts(runner, case, counts):
    """Check the case's first tokens, for each of `counts`, against one run of the reference.

    The weights are initializers, as in a real model: kernels may read those earlier than inputs.
    """
    varying = [name for name in schemas.ops()[case.op].step.tokens if name in case.inputs]
    model = case.model()
    for value in [value for value in model.graph.input if value.name not in varying]:
        model.graph.initializer.append(numpy_helper.from_array(case.inputs[value.name], value.name))
        model.graph.input.remove(value)
    session, report = runner.new_session(model.SerializeToString()), ""
    for count in counts:
        part = replace(case, inputs={name: case.inputs[name][:count] for name in varying})
        expected = {name: x[:count] for name, x in case.expected.items()}
        shapes = {name: x.shape for name, x in expected.items()}
        if fault := case.report(runner.run(part, shapes=shapes, session=session), expected):
            report += f"{count} tokens: {fault}"
    assert not report, report
