"""Reading the JSON files that come with a model, and typed values from them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ortgdn.arguments import is_finite
from ortgdn.errors import OrtgdnError


def read_text(file: Path) -> str:
    """Accepts UTF-8, UTF-16 and UTF-32, with or without a byte-order mark."""
    data = file.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise OrtgdnError(f"{file} is not Unicode text ({error}): save it as UTF-8") from error


def write_json(file: Path, values: Mapping[str, Any]) -> None:
    file.unlink(missing_ok=True)  # it may be a link
    file.write_bytes(json.dumps(values, indent=2, ensure_ascii=False).encode() + b"\n")


class Settings:
    """A JSON object. A key that is null counts as absent, and errors name the file and the key."""

    def __init__(self, values: Mapping[str, Any], file: Path) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()
        self.file = file

    @classmethod
    def read(cls, file: Path, *, optional: bool = False) -> "Settings":
        if not file.is_file():
            if optional:
                return cls({}, file)
            raise OrtgdnError(f"{file} is missing: give a complete model folder")
        try:
            values = json.loads(read_text(file))
        except (ValueError, RecursionError) as error:
            raise OrtgdnError(f"{file} is not valid JSON ({error}): mend or replace it") from error
        if not isinstance(values, dict):
            raise OrtgdnError(f"{file} does not hold a JSON object: mend or replace it")
        return cls(values, file)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def whole(self) -> dict[str, Any]:
        """With its nulls, to be written again."""
        return self.values | dict.fromkeys(sorted(self.nulls))

    def invalid(self, key: str, expected: str) -> OrtgdnError:
        found = f"is {json.dumps(self.values[key]):.80}" if key in self else "is missing"
        return OrtgdnError(f"{self.file}: {key} {found}, but must be {expected}")

    def section(self, key: str) -> "Settings":
        values = self.values.get(key, {})
        if not isinstance(values, dict):
            raise self.invalid(key, "an object")
        return Settings(values, self.file)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        return Settings({**defaults, **self.values}, self.file)

    def integer(self, key: str, default: int | None = None, *, most: int = 2**22) -> int:
        value: Any = self.values.get(key, default)
        if not _is_whole(value) or not 1 <= value <= most:
            raise self.invalid(key, f"a whole number from 1 to {most}")
        return int(value)

    def integers(self, key: str) -> list[int]:
        """A list of whole numbers, which the file may give as one number or not at all."""
        value = self.values.get(key, [])
        values = value if isinstance(value, list) else [value]
        if not all(_is_whole(item) and item >= 0 for item in values):
            raise self.invalid(key, "a whole number or a list of them")
        return [int(item) for item in values]

    def number(self, key: str, default: float | None = None) -> float:
        value: Any = self.values.get(key, default)
        if not is_number(value) or value <= 0:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.values.get(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self.values.get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def choice(self, key: str, *choices: str) -> str:
        """One of `choices`; the first when the key is absent."""
        value = self.text(key, choices[0])
        if value not in choices:
            raise self.invalid(key, " or ".join(choices))
        return value


def is_number(value: object) -> bool:
    """A finite one, and not true or false."""
    return type(value) in (int, float) and is_finite(value)


def _is_whole(value: object) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())
