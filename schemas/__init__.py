"""The op contracts, read from the TOML files beside this module.

The build imports this package before any dependency is installed, so it uses only the standard
library.
"""

import functools
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from .step import Step

CONTRIB_DOMAIN = "com.microsoft"
DOMAIN = "ai.ortgdn"
MOST_CAPTURED = 8
"""The largest `state_update_capacity`."""
MOST_ALTERNATIVES = 20
"""How many tokens `Sample` can list beside the chosen one."""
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
    mixed: bool = False
    """Its element type is chosen apart from that of other ports of its `type`."""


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
    variants: int = 1
    """How many names it has. Tools that drop overloads keep only one fallback for each name."""
    cpu_only: bool = False
    commits: int = 0
    """Of an op that undoes drafts: how many states it takes for each layer."""
    step: Step | None = None

    def most(self, attribute: str) -> int:
        """The largest value of an attribute that has one."""
        [most] = (each.max for each in self.attributes if each.name == attribute)
        assert most is not None
        return most

    @property
    def names(self) -> list[str]:
        return [self.name, *(f"{self.name}_{number}" for number in range(1, self.variants))]

    def committed_input(self, output: int) -> int:
        """Of an op that `commits`: the index of the state that an output carries on."""
        layer, state = divmod(output, self.commits)
        return len(self.inputs) - 1 + 2 * self.commits * layer + state


def _ports(table: Mapping[str, dict[str, Any]]) -> Iterator[Port]:
    """An entry with `matrix = true` stands for three inputs: weights, scales and zero points."""
    for name, fields in table.items():
        if fields.pop("matrix", False):
            yield Port(name, "TW", **fields, mixed=True)
            yield Port(f"{name}_scales", "TS", "", optional=True, mixed=True)
            yield Port(f"{name}_zero_points", "TZ", "", optional=True)
        else:
            yield Port(name, **{"mixed": fields.get("variadic", False), **fields})


def read(path: Path) -> Op:
    fields = tomllib.loads(path.read_text(encoding="utf-8"))
    return Op(
        name=fields["name"],
        domain=fields["domain"],
        doc=fields["doc"].strip(),
        types=fields["types"],
        inputs=tuple(_ports(fields["inputs"])),
        outputs=tuple(_ports(fields["outputs"])),
        attributes=tuple(Attribute(name, **rest) for name, rest in fields["attributes"].items()),
        variants=fields.get("variants", 1),
        cpu_only=fields.get("cpu_only", False),
        commits=fields.get("commits", 0),
        step=Step.read(fields["step"]) if "step" in fields else None,
    )


@functools.cache
def ops() -> Mapping[str, Op]:
    """Every op of the library, by name."""
    return {op.name: op for op in map(read, sorted(Path(__file__).parent.glob("*.toml")))}


@functools.cache
def op_of(domain: str, op_type: str) -> Op | None:
    """The library's op that a node runs, under any of its names."""
    return next((op for op in ops().values() if op.domain == domain and op_type in op.names), None)
