"""The instruction sets other than the one that this process picked."""

import os
import platform
import subprocess
import sys
from pathlib import Path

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


def python_on(path, *arguments):
    environment = os.environ | {"ORTGDN_CPU_PATH": path}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason=".ci/neon covers the paths of AArch64")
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
