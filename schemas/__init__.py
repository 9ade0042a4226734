"""The op contracts, read from the TOML files beside this module.

The build imports this package before any dependency is installed, so it uses only the standard
library.
"""

import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

CONTRIB_DOMAIN = "com.microsoft"
DOMAIN = "ai.ortgdn"
MOST_CAPTURED = 8
"""The largest `state_update_capacity`."""
Ops = Literal["mixer", "contrib"]
"""How a graph holds a layer: as one `GatedDeltaMixer`, or as `com.microsoft` ops."""


@dataclass(frozen=True)
class Port:
    """One input or output. `type` is a key of `Op.types`."""

    name: str
    type: str
    doc: str
    optional: bool = False
    variadic: bool = False
    on_host: bool = False
    """The tensor stays in CPU memory on every provider."""


@dataclass(frozen=True)
class Attribute:
    """One attribute. It is required when it has no default."""

    name: str
    type: Literal["int", "float", "string"]
    doc: str
    default: int | float | str | None = None
    choices: list[str] | None = None
    min: int | None = None
    max: int | None = None


@dataclass(frozen=True)
class Op:
    name: str
    domain: str
    doc: str
    types: Mapping[str, list[str]]
    """Element types by type variable. An entry may name an earlier variable."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    attributes: tuple[Attribute, ...]


def _read(path: Path) -> Op:
    fields = tomllib.loads(path.read_text(encoding="utf-8"))
    return Op(
        name=fields["name"],
        domain=fields["domain"],
        doc=fields["doc"].strip(),
        types=fields["types"],
        inputs=tuple(Port(name, **port) for name, port in fields["inputs"].items()),
        outputs=tuple(Port(name, **port) for name, port in fields["outputs"].items()),
        attributes=tuple(Attribute(name, **rest) for name, rest in fields["attributes"].items()),
    )


@functools.cache
def ops() -> Mapping[str, Op]:
    """Every op of the library, by name."""
    return {op.name: op for op in map(_read, sorted(Path(__file__).parent.glob("*.toml")))}
