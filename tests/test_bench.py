"""`ortgdn bench`: that it compares like with like. How fast anything is, is no test's business."""

import json

import pytest
from typer.testing import CliRunner

from ortgdn import OrtgdnError
from ortgdn.bench.model import export_random_model
from ortgdn.bench.traffic import Traffic
from ortgdn.cli import app
from ortgdn.export.synthetic import GEOMETRIES, QWEN3_5_0_8B, write_random_checkpoint
from ortgdn.folder import ModelFolder


def bench(line):
    return CliRunner().invoke(app, ["bench", *line.split()], catch_exceptions=False).stdout


def test_every_work_is_timed_beside_its_contenders(device):
    printed = json.loads(bench(f"--device {device} --value-heads 16 --shape 1x2c1 --json"))
    contenders = {row["work"]: row["microseconds"].keys() for row in printed["rows"]}
    assert list(contenders) == ["conv", "recurrence", "norm", "layer", "commit"]
    assert "ortgdn" in contenders.pop("commit")
    assert all({"stock", "ortgdn"} <= names for names in contenders.values())


def test_the_table_names_shapes_and_contenders():
    table = bench("--device cpu --value-heads 16 --shape 2x3 --work norm")
    assert all(word in table for word in ("norm", "2x3", "stock", "ortgdn", "speed-up"))


def test_errors_are_measured_against_float64(device):
    printed = json.loads(bench(f"--device {device} --errors --value-heads 32 --shape 1x70 --json"))
    ours = [row for row in printed["errors"] if row["contender"] == "ortgdn"]
    assert [row["inputs"] for row in ours] == ["random", "similar keys", "one key"]
    tolerance = 1e-5 if device == "cpu" else 1e-2  # for the default types, float and bfloat16
    assert all(0 < row[name] < tolerance for row in ours for name in ("output", "final_state"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shape 0x4", "not like 1x2048"),
        ("--value-heads 20", "multiple of the 16 key heads"),
        ("--dtype bf16", "need --dtype fp32"),
        ("--errors --shape 1x1 --shape 1x2", "one --shape"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(OrtgdnError, match=message):
        bench(f"--device cpu {options}")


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
    monkeypatch.setitem(write_random_checkpoint.__globals__, "_SHARD_ELEMENTS", 200_000)
    monkeypatch.setattr("ortgdn.bench.model.bandwidth", lambda device: 1e9)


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


def test_a_published_geometry_is_timed_with_its_share_of_the_bandwidth(tiny_mixture):
    arguments = "--model 35B-A3B --layers 4 --device cpu --prompt-tokens 20 --lanes 1 --lanes 3"
    steps = json.loads(bench(f"{arguments} --json"))["steps"]
    assert [(row["step"], row["tokens"], row["lanes"]) for row in steps] == [
        ("prefill", 20, 1),
        ("decode", 1, 1),
        ("decode", 1, 3),
        ("verify and commit", 8, 1),
    ]
    floors = [row["bandwidth_share"] * row["milliseconds"] for row in steps]
    assert floors[0] > floors[3] > floors[2] > floors[1] > 2
