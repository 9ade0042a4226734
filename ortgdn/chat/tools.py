"""The tools that a chat offers, and what its reply must be."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ortgdn.arguments import require_type
from ortgdn.chat.schemas import Schema, read_schema
from ortgdn.errors import OrtgdnError

MOST_TOOLS = 512
_NAME = re.compile(r"[^\s<>\"\\]{1,128}")
_FIELDS: dict[str, tuple[type, str]] = {
    "name": (str, "text"),
    "description": (str, "text"),
    "parameters": (dict, "a JSON schema"),
    "strict": (bool, "true or false"),
}


@dataclass(frozen=True)
class Tool:
    function: Mapping[str, Any]
    """What the template shows: `name`, and any of `description`, `parameters` and `strict`."""
    lark: str | None = None
    """The grammar of its only parameter's text."""

    @classmethod
    def of(cls, given: Any, lark: str | None = None) -> "Tool":
        """From OpenAI's `{"type": "function", "function": {...}}`, or the inner object."""
        if not isinstance(given, Mapping) or given.get("type", "function") != "function":
            kind = given["type"] if isinstance(given, Mapping) else type(given).__name__
            raise OrtgdnError(f"a tool of type {kind!s:.40} is not supported: offer a function")
        if not isinstance(inner := given.get("function", given), Mapping):
            raise OrtgdnError("a tool's function must be a JSON object")
        function = {key: inner[key] for key in _FIELDS if inner.get(key) is not None}
        for key, value in function.items():
            require_type(f"a tool's {key}", value, *_FIELDS[key])
        if "parameters" in function:
            function["parameters"] = read_schema("a tool's parameters", function["parameters"])
        if not _NAME.fullmatch(function.get("name", "")):
            raise OrtgdnError(
                "a tool's name must be 1 to 128 characters, none of them <, >, \", \\ or a space"
            )
        return cls(function, lark)

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @property
    def parameters(self) -> Schema:
        return self.function.get("parameters") or {}

    @property
    def strict(self) -> bool:
        return bool(self.function.get("strict"))


@dataclass(frozen=True)
class Toolbox:
    offered: Sequence[Tool] = ()
    mode: Literal["none", "auto", "required"] = "auto"
    allowed: Sequence[str] | None = None
    """The names of those that may be called, if not all."""
    parallel: bool = True

    @classmethod
    def chosen(cls, offered: Sequence[Tool], choice: Any, *, parallel: bool = True) -> "Toolbox":
        """`choice` is a `tool_choice` of either of OpenAI's APIs."""
        allowed = None
        try:
            if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
                subset = choice.get("allowed_tools", choice)
                choice, allowed = subset["mode"], [Tool.of(tool).name for tool in subset["tools"]]
            elif isinstance(choice, Mapping):
                choice, allowed, parallel = "required", [Tool.of(choice).name], False
        except (OrtgdnError, KeyError, TypeError):
            choice = None
        if choice not in ("none", "auto", "required"):
            raise OrtgdnError(
                "tool_choice must be none, auto, required, a function, or allowed_tools with a mode"
            )
        return cls(offered, choice, allowed, parallel)

    def __post_init__(self) -> None:
        names = {tool.name for tool in self.offered}
        if len(self.offered) > MOST_TOOLS:
            raise OrtgdnError(f"{len(self.offered)} tools are over the limit of {MOST_TOOLS}")
        if len(names) < len(self.offered):
            raise OrtgdnError("two tools have the same name")
        for name in set(self.allowed or ()) - names:
            raise OrtgdnError(f"tool_choice names {name:.128}, which is not in tools")
        if self.mode == "required" and not self.callable:
            raise OrtgdnError("tool_choice requires a call, but there are no tools")

    @property
    def callable(self) -> list[Tool]:
        if self.mode == "none":
            return []
        return [t for t in self.offered if self.allowed is None or t.name in self.allowed]
