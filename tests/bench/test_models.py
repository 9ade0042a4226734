"""`ortgdn bench --model`: that it times what it names."""

import json
import runpy
import sys
from pathlib import Path

import onnxruntime as ort
import pytest

import ortgdn
from ortgdn.bench import timing
from ortgdn.bench.generation import time_lanes
from ortgdn.bench.geometries import GEOMETRIES
from ortgdn.bench.model import time_rounds, time_steps
from ortgdn.bench.random_model import export_random_model
from ortgdn.bench.traffic import Traffic
from ortgdn.export.synthetic import QWEN3_5_0_8B, write_random_checkpoint
from ortgdn.folder import ModelFolder
from support.bench import bench, bench_json
from support.checkpoints import SMALL
from support.genai import needs_genai


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr("ortgdn.bench.model.bandwidth", lambda device: 1e9)
    monkeypatch.setattr(timing, "_ROUNDS", 1)


@pytest.fixture
def sessions(monkeypatch):
    """For each session that is made: whether it has the library, and its threads."""
    made, registered, create = [], [], ort.InferenceSession

    def register(options, device):
        registered.append(options)
        return ortgdn.register(options, device)

    def session(model, options, **rest):
        made.append((options in registered, options.intra_op_num_threads))
        return create(model, options, **rest)

    monkeypatch.setattr("ortgdn.runtime.register", register)
    monkeypatch.setattr(ort, "InferenceSession", session)
    return made


def steps_of(printed):
    return [(row["step"], row["tokens"], row["past"]) for row in printed["steps"]]


@pytest.mark.parametrize("name", GEOMETRIES)
def test_geometries_are_the_published_ones(name, test_data):
    folder = next(
        p for p in (test_data / "published").iterdir() if p.name.lower() == f"qwen3.5-{name}"
    )
    config = json.loads((folder / "config.json").read_text())
    published = config["text_config"] | {"tie_word_embeddings": config["tie_word_embeddings"]}
    ours = QWEN3_5_0_8B | GEOMETRIES[name]
    sizes = ours.keys() & published.keys() - {
        "max_position_embeddings",
        "rope_parameters",
        "eos_token_id",
    }
    assert {key: ours[key] for key in sizes} == {key: published[key] for key in sizes}


@pytest.fixture
def tiny_mixture(monkeypatch):
    sizes = {"vocab_size": 320, "hidden_size": 64, "head_dim": 32, "max_position_embeddings": 1024}
    sizes |= {"num_attention_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "num_experts": 16}
    sizes |= {"num_experts_per_tok": 4, "moe_intermediate_size": 32}
    monkeypatch.setitem(GEOMETRIES, "35b-a3b", GEOMETRIES["35b-a3b"] | sizes)


def test_a_large_random_checkpoint_comes_in_shards(tmp_path, monkeypatch):
    monkeypatch.setitem(write_random_checkpoint.__globals__, "_SHARD_ELEMENTS", 200_000)
    checkpoint = write_random_checkpoint(tmp_path / "in", **SMALL, intermediate_size=96)
    assert len([*checkpoint.glob("*.safetensors")]) > 1
    assert ortgdn.export(checkpoint, tmp_path / "out", device="cpu").check_error < 1e-3


def test_a_step_s_traffic_counts_what_it_reads(tiny_mixture, tmp_path):
    folder = export_random_model(tmp_path, "cpu", "fp32", geometry="35b-a3b", layers=4)
    traffic = Traffic.of(ModelFolder.open(folder), "cpu")
    assert (traffic.experts, traffic.active) == (4 * 16 * 3 * 32 * 64 * 4, 0.25)
    assert traffic.cached_token == 2 * 2 * 32 * 4
    assert traffic.state == 3 * (2 * 16 * 16 + 96 * 3) * 4
    head, blocks = 320 * 64, 4 * (3 * 512 + 17) * 64
    mixers = 3 * (96 + 32 + 4 + 32) * 64 + (128 + 64 + 64 + 64) * 64
    assert traffic.weights == pytest.approx(4 * (head + blocks + mixers), rel=0.02)
    assert traffic.step(2, 1, 9) == traffic.weights + traffic.experts * 7 / 16 + 2 * (
        2 * traffic.state + 10 * traffic.cached_token
    )


def test_a_mixed_load_has_three_requests_a_lane(tiny_mixture, monkeypatch):
    monkeypatch.setattr("ortgdn.bench.mixed._MEAN_TOKENS", (16, 8))
    arguments = "--model 35b-a3b --layers 4 --device cpu --prompt-tokens 8 --mixed 2"
    [load] = bench_json(arguments)["mixed"]
    assert (load["lanes"], load["requests"]) == (2, 6)
    assert load["tokens_per_second"] > 0


def test_a_published_geometry_is_timed_with_its_share_of_the_bandwidth(tiny_mixture):
    arguments = "--model 35B-A3B --layers 4 --device cpu --prompt-tokens 20 --lanes 1 --lanes 3"
    steps = bench_json(arguments)["steps"]
    assert [(row["step"], row["tokens"], row["lanes"]) for row in steps] == [
        ("prefill", 20, 1),
        ("decode", 1, 1),
        ("decode", 1, 3),
        ("verify and commit", 8, 1),
        ("verify and commit", 8, 3),
    ]
    floors = [row["bandwidth_share"] * row["milliseconds"] for row in steps]
    assert floors[0] > floors[3] > floors[2] > floors[1] > 2


def test_steps_and_lanes(small):
    steps = time_steps(small / "target", "cpu", prompts=[2048, 10], prefills=1, steps=1)
    assert [(row.step, row.tokens, row.past) for row in steps] == [
        ("prefill", 10, 0),
        ("prefill", 511, 0),
        ("decode", 1, 10),
        ("verify and commit", 8, 10),
    ]
    rows = time_lanes(
        small / "target", "cpu", drafters=[None], lanes=[1, 8], new_tokens=4, repeats=1
    )
    assert [(row.lanes, row.target_calls) for row in rows] == [(1, 32), (8, 4)]


def test_rounds_of_random_heads(tmp_path, monkeypatch):
    monkeypatch.setitem(GEOMETRIES, "small", SMALL | {"intermediate_size": 96})
    folder = export_random_model(tmp_path, "cpu", geometry="small", heads=["mtp", "dflash"])
    rows = time_rounds(folder, "cpu", "mtp", 3, lanes=[1, 2], steps=1)
    rows += time_rounds(folder, "cpu", "dflash", steps=1)
    assert [(row.step, row.tokens, row.lanes) for row in rows] == [
        ("round, mtp", 4, 1),
        ("round, mtp", 4, 2),
        ("round, dflash", 8, 1),
    ]


@pytest.mark.parametrize("stock", [False, True])
def test_every_session_follows_stock_and_threads(small, sessions, stock):
    options = "--device cpu --prompt-tokens 9 --draft none --lanes 1 --new-tokens 3 --threads 1"
    printed = bench_json(f"--model {small}/drafter {options} {'--stock' * stock}")
    assert steps_of(printed) == [("prefill", 9, 0), ("decode", 1, 9)]
    assert [row["target_calls"] for row in printed["generation"]] == [24]
    assert sessions == [(not stock, 1)] * 2


def test_two_decoders_take_turns(small, sessions):
    pair = f"--model {small}/target --against {small}/drafter/model.onnx --device cpu --threads 1"
    printed = bench_json(f"{pair} --prompt-tokens 600 --prompt-tokens 9")
    assert steps_of(printed) == [("prefill", 9, 0), ("prefill", 511, 0), ("decode", 1, 9)]
    assert sessions == [(False, 1), (True, 1)]
    assert all(r["speedup"] == r["against_ms"] / r["model_ms"] for r in printed["steps"])


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("genai0132_cpu_fp32", [("prefill", 9, 0), ("decode", 1, 9)]),
        ("mobius_standard", [("prefill", 9, 0), ("decode", 1, 9)]),
        ("dynamo_q35_decode", [("decode", 1, 0)]),
    ],
)
def test_other_tools_decoders(test_data, name, steps):
    folder = test_data / "exports" / name
    printed = bench_json(f"--model {folder} --against {folder} --device cpu --prompt-tokens 9")
    assert steps_of(printed) == steps


def test_a_prompt_past_an_unknown_context_is_explained(test_data):
    with pytest.raises(ortgdn.OrtgdnError, match="lower --prompt-tokens"):
        bench(f"--model {test_data}/exports/mobius_standard --stock --device cpu")


@needs_genai
def test_genai_runs_its_own_loop(small, sessions):
    pair = f"--model {small}/target --against {small}/drafter --genai --threads 1"
    printed = bench_json(f"{pair} --prompt-tokens 20 --prompt-tokens 9")
    assert steps_of(printed) == [("prefill", 9, 0), ("prefill", 20, 0), ("decode", 1, 9)]
    assert "milliseconds" in bench(f"--model {small}/target --genai --prompt-tokens 9")
    assert not sessions


def test_the_random_checkpoint_exports(tiny_mixture, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", "35b-a3b", str(tmp_path / "random"), "--layers", "4"])
    runpy.run_path(Path(__file__).parents[2] / "benchmarks/random_checkpoint.py")
    assert ortgdn.export(tmp_path / "random", tmp_path / "onnx", device="cpu").check_error < 1e-4


def test_generation_runs_on_the_device_that_is_named(small, monkeypatch):
    devices, create = [], ortgdn.Generator

    def generator(folder, device=None, **options):
        devices.append(device)
        return create(folder, device=device, **options)

    monkeypatch.setattr("ortgdn.bench.generation.Generator", generator)
    options = "--device cpu --prompt-tokens 9 --draft none --lanes 1 --new-tokens 1"
    bench(f"--model {small}/drafter {options}")
    assert devices == ["cpu"]
