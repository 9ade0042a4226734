"""The benchmark's random heads load, and it times the rounds that it names."""

from ortgdn.bench import model
from support.checkpoints import SMALL


def test_rounds_of_random_heads(tmp_path, monkeypatch):
    monkeypatch.setitem(model.GEOMETRIES, "small", SMALL | {"intermediate_size": 96})
    folder = model.export_random_model(tmp_path, "cpu", geometry="small", heads=["mtp", "dflash"])
    rows = model.time_rounds(folder, "cpu", "mtp", 3, lanes=[1, 2], steps=1)
    rows += model.time_rounds(folder, "cpu", "dflash", steps=1)
    assert [(row.step, row.tokens, row.lanes) for row in rows] == [
        ("round, mtp", 4, 1),
        ("round, mtp", 4, 2),
        ("round, dflash", 8, 1),
    ]
