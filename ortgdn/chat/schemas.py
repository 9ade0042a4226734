"""JSON schemas as pydantic, zod, OpenAPI and MCP servers write them."""

import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

import jsonschema_rs

from ortgdn.arguments import require_type
from ortgdn.errors import OrtgdnError

Schema = dict[str, Any]

_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_TYPES |= {list: "array", dict: "object"}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_DATA = {"const", "enum", "default", "examples", "example", "required", "dependentRequired"}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "schemas"}
_BY_NAME |= {"dependentSchemas", "dependencies"}
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "then", "else")
_MOST_VISITS, _MOST_ALTERNATIVES, _DEEPEST = 2048, 256, 32
_CLASS_BEFORE_HYPHEN = re.compile(r"(\\[wds])-|\\.")


def read_schema(name: str, given: Any) -> Schema:
    """A caller's, with JSON's types alone: a tuple becomes a list."""
    require_type(name, given, dict, "a JSON schema")
    try:
        return dict(json.loads(json.dumps(given, ensure_ascii=False).encode()))
    except (TypeError, ValueError, RecursionError) as error:
        raise OrtgdnError(f"{name} must hold only JSON ({error})") from error


def type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPES[type(value)]


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(schema: Schema) -> set[str]:
    """Those that both its `type` and its list of values allow."""
    given = schema.get("type", [])
    known = {*_TYPES.values()}
    types = {str(kind) for kind in (given if isinstance(given, list) else [given])} & known or known
    if "number" in types:
        types.add("integer")
    if schema.get("nullable") is True:
        types.add("null")
    values = listed_values(schema)
    return types if values is None else types & set(map(type_of, values))


def properties_of(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(schema: Schema) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def schema_of(schema: Schema, name: str | None) -> Any:
    """For None, that of any parameter that it does not list."""
    if name is not None and name in (properties := properties_of(schema)):
        return properties[name]
    patterns = schema.get("patternProperties")
    if isinstance(patterns, dict) and patterns:
        return {"anyOf": [*patterns.values(), schema.get("additionalProperties", False)]}
    return schema.get("additionalProperties", True)


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas with no reference or union at their top, one of which fits whatever `schema` does.

    They may allow more than it: anything, where it is too tangled to follow.
    """
    visits = 0

    def expand(schema: Any, depth: int) -> list[Schema]:
        nonlocal visits
        visits += 1
        if not isinstance(schema, dict) or visits > _MOST_VISITS or depth > _DEEPEST:
            return [] if schema is False else [{}]
        found = [{key: value for key, value in schema.items() if key not in _COMBINING}]
        for union in _unions(schema, root):
            choices = [each for member in union for each in expand(member, depth + 1)]
            if len(found) * len(choices) <= _MOST_ALTERNATIVES:
                found = [both for a in found for b in choices if (both := _both(a, b)) is not None]
        return found

    return expand(schema, 0)


def _unions(schema: Schema, root: Schema) -> list[list[Any]]:
    """A value must fit one schema of each."""
    unions = [schema[key] for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)]
    if isinstance(schema.get("allOf"), list):
        unions += [[member] for member in schema["allOf"]]
    if "if" in schema:
        unions.append([schema.get("then"), schema.get("else")])
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        unions.append([_target(reference, root)])
    return unions


def _target(reference: str, root: Any) -> Any:
    for step in unquote(reference).split("/")[1:]:
        members = {str(i): item for i, item in enumerate(root)} if isinstance(root, list) else root
        key = step.replace("~1", "/").replace("~0", "~")
        root = members.get(key) if isinstance(members, dict) else None
    return root


def _both(a: Schema, b: Schema) -> Schema | None:
    """None if no type fits both."""
    if not (types := types_of(a) & types_of(b)):
        return None
    both = a | b | {"type": sorted(types)}
    if required := required_of(a) + required_of(b):
        both["required"] = required
    if ours := properties_of(a):
        theirs = properties_of(b)
        shared = {name: {"allOf": [ours[name], theirs[name]]} for name in ours.keys() & theirs}
        both["properties"] = ours | theirs | shared
    return both


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """With `change` applied to a copy of it and of each schema inside it."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {}
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            inner[key] = {name: rewritten(member, change) for name, member in value.items()}
        else:
            inner[key] = value if key in _DATA else rewritten(value, change)
    return change(inner)


def modernised(schema: Schema) -> Schema:
    """In the 2020 draft's words, and without annotations."""
    modern: Schema = rewritten(schema, _modern)
    modern.pop("$id", None)
    return modern


def _modern(schema: Schema) -> Schema:
    schema = {
        k: v for k, v in schema.items() if k not in _ANNOTATIONS and (v is not None or k == "const")
    }
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#/"):
        schema["$ref"] = "#" + quote(unquote(reference[1:]), safe="/$~")
    if isinstance(pattern := schema.get("pattern"), str):  # JavaScript takes [\w-.]
        schema["pattern"] = _CLASS_BEFORE_HYPHEN.sub(
            lambda m: rf"{m[1]}\-" if m[1] else m[0], pattern
        )
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = (
            schema["items"],
            schema.pop("additionalItems", True),
        )
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if schema.pop("nullable", None) is True and isinstance(schema.get("type"), str):
        schema["type"] = sorted({schema["type"], "null"})
    return schema


class Check:
    """Holds finished JSON to all of a modernised schema, of which a grammar enforces only most."""

    def __init__(self, schema: Schema) -> None:
        try:
            self._validator = jsonschema_rs.Draft202012Validator(schema, offline=True)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise unenforceable(str(error)) from error

    def problem(self, value: Any) -> str | None:
        for error in self._validator.iter_errors(value):
            return f"{error.message:.200} (at /{'/'.join(map(str, error.schema_path)):.200})"
        return None


def unenforceable(cause: str) -> OrtgdnError:
    first = cause.partition("\n")[0]
    return OrtgdnError(f"the schema cannot be enforced: {first:.300}")
