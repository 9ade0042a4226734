"""Printing a benchmark's records."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Table

from ortgdn.cli.output import out, print_json
from ortgdn.runtime import Device


def print_records(
    device: Device, groups: Mapping[str, Sequence[Any]], as_json: bool, float_format: str = ".2f"
) -> None:
    """Each group is a table or a JSON key, and holds dataclasses of one kind."""
    if as_json:
        print_json({"device": device, **groups})
        return
    for records in filter(None, groups.values()):
        rows = [dataclasses.asdict(record) for record in records]
        table = Table(*(name.replace("_", " ") for name in rows[0]))
        for row in rows:
            cells = ("" if x is None else x for x in row.values())
            table.add_row(*(format(x, float_format * isinstance(x, float)) for x in cells))
        out.print(table)
