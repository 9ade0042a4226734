"""The types of a tool's arguments.

The models write a string bare and any other value as JSON, so `5` may be either. Only the tool's
schema can tell.
"""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from ortgdn.chat.schemas import (
    Schema,
    alternatives,
    listed_values,
    properties_of,
    required_of,
    schema_of,
    type_of,
    types_of,
)

_SURROGATE = re.compile("[\ud800-\udfff]")
_WORDS = {"true": True, "false": False, "null": None, "None": None}
_LONGEST_PYTHON = 2**16
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class Parameters:
    """A tool's `parameters`. Any JSON will do: what is no schema says nothing."""

    def __init__(self, root: Schema) -> None:
        self.root = root

    @functools.cached_property
    def variants(self) -> list[Schema]:
        """The objects of which the arguments must be one."""
        return [each for each in alternatives(self.root, self.root) if "object" in types_of(each)]

    @property
    def is_union(self) -> bool:
        return len(self.variants) > 1

    def has(self, name: str) -> bool:
        """Whether it lists that parameter, or lists none."""
        listed = [properties_of(variant) for variant in self.variants]
        return not any(listed) or any(name in properties for properties in listed)

    def narrowed(self, texts: Mapping[str, str]) -> "Parameters":
        """With only the variants that best fit the arguments that the model wrote as `texts`."""
        misfits = [self._misfits(variant, texts) for variant in self.variants]
        narrow, least = Parameters(self.root), min(misfits)
        narrow.variants = [v for v, n in zip(self.variants, misfits, strict=True) if n == least]
        return narrow

    def types(self, name: str) -> set[str]:
        return _types(self._schemas(name))

    def as_json(self, name: str, text: str) -> str | None:
        """The argument that the model wrote as `text`. None if that leaves it out."""
        schemas = self._schemas(name)
        types = _types(schemas)
        if not text.strip() and "string" not in types:
            return "null" if "null" in types else None
        return to_json(_read(text, schemas))

    def _schemas(self, name: str) -> list[Schema]:
        listing = [variant for variant in self.variants if name in properties_of(variant)]
        schemas = [schema_of(variant, name) for variant in listing or self.variants]
        return [each for schema in schemas for each in alternatives(schema, self.root)] or [{}]

    def _misfits(self, variant: Schema, texts: Mapping[str, str]) -> int:
        count = sum(name not in texts for name in required_of(variant))
        for name, text in texts.items():
            schemas = alternatives(schema_of(variant, name), self.root)
            count += name not in properties_of(variant) or not _fits(_read(text, schemas), schemas)
        return count


def to_json(value: Any) -> str:
    """Half a surrogate pair, which JSON can spell and UTF-8 cannot, is replaced."""
    return _SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False, allow_nan=False))


def whole_arguments(text: str) -> dict[str, Any] | None:
    """Of a call that the parser read. None if it was cut short."""
    with contextlib.suppress(ValueError, RecursionError):
        return dict(json.loads(text))
    return None


def _types(schemas: list[Schema]) -> set[str]:
    return set().union(*map(types_of, schemas))


def _fits(value: Any, schemas: list[Schema]) -> bool:
    return any(
        type_of(value) in types_of(schema)
        and ((values := listed_values(schema)) is None or value in values)
        for schema in schemas
    )


def _read(text: str, schemas: list[Schema]) -> Any:
    """The value that `text` spells, unless a string fits the schemas better."""
    with contextlib.suppress(*_UNREADABLE):
        value = json.loads(to_json(_literal(text.strip())))
        if "string" not in _types(schemas) or (
            not isinstance(value, str) and _fits(value, schemas)
        ):
            return value
    return text


def _literal(text: str) -> Any:
    """JSON, or else Python's spelling, in which Qwen3.5's template shows earlier calls."""
    for word in (text, text.lower()):
        if word in _WORDS:
            return _WORDS[word]
    try:
        return json.loads(text, strict=False)
    except ValueError:
        if not text.startswith(("[", "{")) or len(text) > _LONGEST_PYTHON:
            raise
    return ast.literal_eval(text)
