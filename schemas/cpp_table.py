"""Writes the C++ op table: `python -m schemas.cpp_table OUT.h`, run by the build."""

import sys
from collections.abc import Iterator
from pathlib import Path

from . import Attribute, Op, Port, ops

_ELEMENTS = {
    "float": "kFloat",
    "float16": "kFloat16",
    "bfloat16": "kBFloat16",
    "int32": "kInt32",
    "int64": "kInt64",
    "uint8": "kUint8",
}
_ATTRIBUTE_TYPES = {"int": "int64_t", "float": "float", "string": "std::string"}


def _type_bindings(op: Op) -> list[dict[str, str]]:
    """Every way to give each type variable an element type."""
    bindings: list[dict[str, str]] = [{}]
    for variable, allowed in op.types.items():
        bindings = [
            {**binding, variable: element}
            for binding in bindings
            for element in dict.fromkeys(binding.get(entry, entry) for entry in allowed)
        ]
    return bindings


def _constant(name: str) -> str:
    return "k" + name.title().replace("_", "")


def _port(port: Port) -> str:
    arity = "kVariadic" if port.variadic else "kOptional" if port.optional else "kRequired"
    return f'{{"{port.name}", abi::{arity}, {str(port.on_host).lower()}}}'


def _signatures(op: Op) -> Iterator[str]:
    """ORT wants one kernel for each signature, and no type for a mixed port."""
    for binding in _type_bindings(op):
        elements = (
            "kUndefined" if port.mixed else _ELEMENTS[binding[port.type]]
            for port in op.inputs + op.outputs
        )
        yield "{" + ", ".join(f"abi::{element}" for element in elements) + "}"


def _read(attribute: Attribute) -> str:
    name, default = attribute.name, attribute.default
    if attribute.type == "string":
        choices = ", ".join(f'"{choice}"' for choice in attribute.choices or [])
        return f'node.Choice("{name}", "{default}", {{{choices}}})'
    if attribute.type == "float":
        return f'node.Float("{name}", {default}f)'
    least = "INT32_MIN" if attribute.min is None else attribute.min
    most = "INT32_MAX" if attribute.max is None else attribute.max
    return f'node.Int("{name}", {"std::nullopt" if default is None else default}, {least}, {most})'


def _struct(op: Op) -> Iterator[str]:
    yield f"struct {op.name} {{"
    for kind, ports in (("Input", op.inputs), ("Output", op.outputs)):
        yield f"  enum {kind}Index {{ {', '.join(_constant(port.name) for port in ports)} }};"
    for attribute in op.attributes:
        yield f"  {_ATTRIBUTE_TYPES[attribute.type]} {attribute.name};"
    yield f"  static constexpr bool kCpuOnly = {str(op.cpu_only).lower()};"
    yield "  std::vector<bool> constant_inputs;"
    yield f"  explicit {op.name}(const Node& node) :"
    for attribute in op.attributes:
        yield f"      {attribute.name}({_read(attribute)}),"
    yield f"      constant_inputs(node.ConstantInputs({len(op.inputs)})) {{}}"
    yield f'  static Schema Describe(const char* name = "{op.name}") {{'
    yield f'    return {{"{op.domain}", name,'
    for entries in (map(_port, op.inputs), map(_port, op.outputs), dict.fromkeys(_signatures(op))):
        yield f"            {{{', '.join(entries)}}},"
    yield "    };\n  }\n};\n"
    for name in op.names[1:]:
        yield f"struct {name} : {op.name} {{\n  using {op.name}::{op.name};"
        yield f'  static Schema Describe() {{ return {op.name}::Describe("{name}"); }}\n}};'


def header() -> str:
    lines = ["// Generated from schemas/*.toml.", "#pragma once", '#include "ort/node.h"']
    lines.append("namespace ortgdn::schema {\n")
    for op in ops().values():
        lines.extend(_struct(op))
    names = [name for op in ops().values() for name in op.names]
    lines.append(f"using All = std::tuple<{', '.join(names)}>;\n}}\n")
    lines.append("namespace ortgdn {\nclass Call;")
    lines.extend(f"void Compute(const schema::{name}& op, const Call& call);" for name in ops())
    lines.append("}\n")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(header(), encoding="utf-8")
