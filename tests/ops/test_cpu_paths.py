"""The instruction sets other than the one that this process picked."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ortgdn

ROOT = Path(__file__).parents[2]
# Each needs what the next needs, and more.
X86_PATHS = ["avx512bf16", "avx512vnni", "avx512", "avx2", "baseline"]
# The AVX-512 paths differ only in their products.
PRODUCTS = ["test_smoke.py", "test_projection.py::test_activations_rounded_to_8_bits"]
SELECTION = [
    *PRODUCTS,
    "test_norm.py",
    "test_properties.py::test_valid_cases_match_the_reference",
    "test_conv.py::test_every_16_bit_value_converts_and_rounds_to_nearest_even",
    "test_mixer.py::test_state_types_and_layouts",
    "test_hazards.py::test_saturated_gate_activations",
]
needs_x86 = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason=".ci/neon covers the paths of AArch64"
)


def python_on(path, *arguments):
    environment = os.environ | {"ORTGDN_CPU_PATH": path}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@needs_x86
def test_the_widest_path_is_picked():
    """NumPy asks the processor for itself."""
    has = np._core._multiarray_umath.__cpu_features__
    needs = ["AVX512BF16", "AVX512VNNI", "AVX512_SKX", "AVX2"]
    widest = next((p for p, need in zip(X86_PATHS, needs, strict=False) if has[need]), "baseline")
    assert ortgdn.build_info().cpu_path == (os.environ.get("ORTGDN_CPU_PATH") or widest)


@needs_x86
@pytest.mark.parametrize("path", X86_PATHS[1:])
def test_a_narrower_path_passes_the_op_tests(path):
    if X86_PATHS.index(path) <= X86_PATHS.index(ortgdn.build_info().cpu_path):
        pytest.skip(f"{path} is not narrower than this process's own path")
    chosen = python_on(path, "-c", "import ortgdn; print(ortgdn.build_info().cpu_path)")
    assert chosen.stdout.strip() == path
    tests = [f"tests/ops/{name}" for name in (PRODUCTS if "avx512" in path else SELECTION)]
    result = python_on(path, "-m", "pytest", "-q", "-m", "not gpu", *tests)
    assert result.returncode == 0, result.stdout


def test_an_unknown_path_is_an_error():
    test = "tests/ops/test_smoke.py::test_matches_the_reference[cpu-mixer_prefill]"
    result = python_on("mmx", "-m", "pytest", "-q", test)
    assert result.returncode == 1
    assert "ORTGDN_CPU_PATH must be one of" in result.stdout
