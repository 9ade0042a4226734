"""Checks on what callers pass, each with a message that names the argument."""

import math
import reprlib
from collections.abc import Iterable
from numbers import Integral, Real
from types import UnionType
from typing import Any, get_args

from ortgdn.errors import OrtgdnError


def require_type(name: str, value: object, kind: type | UnionType, expected: str) -> None:
    if not isinstance(value, kind):
        raise _refusal(name, value, expected)


def require_function(name: str, value: object) -> None:
    """Or None."""
    if value is not None and not callable(value):
        raise _refusal(name, value, "a function")


def require_integer(name: str, value: Any, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise _refusal(name, value, "an integer")
    if not least <= int(value) <= most:
        raise _refusal(name, value, f"at least {least}" if value < least else f"at most {most}")


def require_number(name: str, value: Any, least: float, most: float, above: bool = False) -> None:
    if not isinstance(value, Real) or not is_finite(value):
        raise _refusal(name, value, "a finite number")
    if float(value) < least or (above and value == least):
        raise _refusal(name, value, f"above {least:g}" if above else f"at least {least:g}")
    if float(value) > most:
        raise _refusal(name, value, f"at most {most:g}")


def require_choice(name: str, value: object, literal: object) -> None:
    """One of the strings of a `Literal` type."""
    if value not in get_args(literal):
        raise _refusal(name, value, " or ".join(get_args(literal)))


def is_finite(number: Any) -> bool:
    """As a float, which a long integer cannot become."""
    try:
        return math.isfinite(number)
    except OverflowError:
        return False


def token_ids(name: str, values: Any, vocab_size: float = math.inf) -> list[int]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise _refusal(name, values, "a list of token ids")
    tokens = list(values)
    for kind in set(map(type, tokens)) - {int}:
        if kind is bool or not issubclass(kind, Integral):
            raise _refusal(name, tokens, f"a list of token ids, not of {kind.__name__}")
        tokens = [int(token) if type(token) is kind else token for token in tokens]
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocab_size:
            raise OrtgdnError(f"{name} holds token {token}, which is not in the model's vocabulary")
    return tokens


def _refusal(name: str, value: object, expected: str) -> OrtgdnError:
    return OrtgdnError(f"{name} is {reprlib.repr(value)}, but must be {expected}")
