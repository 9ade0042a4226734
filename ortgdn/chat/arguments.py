"""The types of a tool's arguments.

The models write a string bare and any other value as JSON, so `5` may be either. Only the tool's
schema can tell.
"""

import json
from typing import Any, NoReturn

Schema = dict[str, Any]

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Qwen3.5's template shows earlier calls with these."""
_ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment"})
_MOST_BRANCHES = 256


class Parameters:
    """A tool's `parameters`. Any JSON will do: what is no schema says nothing."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self.schema = self._resolved(root)
        properties = self.schema.get("properties")
        self.properties: Schema = properties if isinstance(properties, dict) else {}

    def of(self, name: str) -> Any:
        return self.properties.get(name, self.schema.get("additionalProperties", True))

    def types(self, name: str) -> set[str]:
        """The JSON types that an argument may have, with integers as numbers."""
        branches = self._branches(name, "anyOf", "oneOf", "allOf")
        return {kind for branch in branches for kind in _types(branch)} or {*_TYPES.values()}

    def bare_strings(self, name: str) -> list[Schema] | None:
        """The argument's string schemas, if a grammar can spell each without quotes, and nothing
        else but null is allowed."""
        if not self.types(name) <= {"string", "null"}:
            return None
        strings = []
        for branch in self._branches(name, "anyOf"):
            keys = branch.keys() - _ANNOTATIONS - {"type"}
            types, values = _types(branch), _values(branch)
            if types and keys <= {"minLength", "maxLength"}:
                strings += [branch] * ("string" in types)
            elif types and len(keys) == 1 and values:
                strings += [{"const": v} for v in values if _TYPES[type(v)] in types - {"null"}]
            elif keys != {"anyOf"} or "type" in branch:
                return None
        return strings or None

    def _branches(self, name: str, *keywords: str) -> list[Schema]:
        branches = [self._resolved(self.of(name))]
        for branch in branches:
            for keyword in keywords:
                if isinstance(branch.get(keyword), list) and len(branches) < _MOST_BRANCHES:
                    branches += map(self._resolved, branch[keyword])
        return branches

    def _resolved(self, schema: Any) -> Schema:
        """With a reference into the same document replaced by its target."""
        if not isinstance(schema, dict):
            return {}
        reference, target = schema.get("$ref"), self.root
        if not isinstance(reference, str) or not reference.startswith("#/"):
            return schema
        for key in reference.split("/")[1:]:
            if not isinstance(target := target.get(key), dict):  # type: ignore[assignment]
                return schema
        rest = {key: value for key, value in schema.items() if key != "$ref"}
        return schema if (rest.keys() & target.keys()) - _ANNOTATIONS else target | rest


def _values(schema: Schema) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def _types(schema: Schema) -> set[str]:
    """Those that both its `type` and its list of values allow. Empty if it has neither."""
    given = schema.get("type", [])
    named = {str(kind) for kind in (given if isinstance(given, list) else [given])}
    named = {"number" if kind == "integer" else kind for kind in named}
    listed = {_TYPES[type(value)] for value in _values(schema)}
    return named & listed if named and listed else named | listed


def as_json(text: str, types: set[str]) -> str:
    """The JSON for an argument that the model wrote as `text`."""
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = _TYPES[type(json.loads(literal, parse_constant=_refuse))]
    except (ValueError, RecursionError):
        kind = None
    if kind and ("string" not in types or kind in types - {"string"}):
        return literal
    return json.dumps(text, ensure_ascii=False)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
