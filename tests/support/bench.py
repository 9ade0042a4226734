"""Running `ortgdn bench`."""

import json

from typer.testing import CliRunner

from ortgdn.cli import app


def bench(line):
    return CliRunner().invoke(app, ["bench", *line.split()], catch_exceptions=False).stdout


def bench_json(line):
    return json.loads(bench(f"{line} --json"))
