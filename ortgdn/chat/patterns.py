"""What a schema asks of a string, as far as llguidance can enforce it."""

import functools
import re

import llguidance

from ortgdn.chat.schemas import Schema, unenforceable

ANY_TEXT = "(?s:.*)"
_MOST_COUNTED = {"minLength": 1024, "maxLength": 8192}
"""Each character that a length counts costs the lexer states, of which it has 250,000."""
_LOOKAROUND = re.compile(r"\(\?<?[=!](?:\\.|\[(?:\\.|[^\]\\])*+\]|\([^()]*+\)|[^()\[\\])*+\)")
_DATE = (
    r"\d{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2\d)|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31)"
)
_HOURS_AND_MINUTES = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOURS_AND_MINUTES}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_HOURS_AND_MINUTES})?"
_LABEL = r"[A-Za-z\d](?:[A-Za-z\d-]{0,61}[A-Za-z\d])?"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(?:\d+[YMWD])*(?:\d+[YMWD]|T(?:\d+[HM])*(?:\d+[HM]|\d+(?:\.\d+)?S))",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "email": rf"[\w!#$%&'*+/=?^`{{|}}~-]+(?:\.[\w!#$%&'*+/=?^`{{|}}~-]+)*@{_LABEL}(?:\.{_LABEL})+",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": r"[\dA-Fa-f]{0,4}(?::[\dA-Fa-f]{0,4}){2,7}",
    "uri": r"[A-Za-z][A-Za-z\d+.-]*:\S*",
    "uuid": r"[\dA-Fa-f]{8}(?:-[\dA-Fa-f]{4}){3}-[\dA-Fa-f]{12}",
}
"""For bare strings. In JSON, llguidance has its own."""


def loosened(schema: Schema) -> Schema:
    """Without what would make llguidance fail. It skips unknown keywords and formats itself."""
    for bound, most in _MOST_COUNTED.items():
        if isinstance(length := schema.get(bound), int | float) and length > most:
            del schema[bound]
    if isinstance(pattern := schema.get("pattern"), str):
        del schema["pattern"]
        if _compiles(pattern := _LOOKAROUND.sub("", pattern)):
            schema["pattern"] = pattern
    return schema


def bare_string(schema: Schema) -> str:
    """A terminal for the strings that a loosened schema allows, without quotes or escapes."""
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    terms = [f"/(?s:.{{{_count(least)},{most and _count(most)}}})/"]
    if isinstance(schema.get("pattern"), str):
        terms.append(_search(schema["pattern"]))
    if str(schema.get("format")) in _FORMATS:
        terms.append(regex(_FORMATS[schema["format"]]))
    return f"({' & '.join(terms)})"


def regex(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"


def _count(length: object) -> int:
    if not isinstance(length, int | float) or length < 0:
        raise unenforceable("minLength and maxLength must be whole numbers")
    return int(length)


def _search(pattern: str) -> str:
    before, after = ANY_TEXT * (not pattern.startswith("^")), ANY_TEXT * (not pattern.endswith("$"))
    return regex(f"{before}(?:{pattern}){after}")


@functools.lru_cache(maxsize=256)
def _compiles(pattern: str) -> bool:
    return not llguidance.LLMatcher.validate_grammar(f"start: {_search(pattern)}")
