"""A conversation as clients send it, in the form that the chat templates read.

The templates know no developer, most take a system message only at the start, and they show no
ids, so that only its place tells which call a result answers.
"""

import contextlib
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ortgdn.arguments import require_type
from ortgdn.chat.arguments import to_json
from ortgdn.chat.content import concatenated, content_of
from ortgdn.errors import OrtgdnError
from ortgdn.tokenizer.template import Messages

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_FIELDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(
        ("role", "name", "tool_call_id", "reasoning_content", "reasoning"), (str, "text")
    ),
    "content": (str | list, "text, or a list of parts"),
    "tool_calls": (list, "a list"),
}
_UNSUPPORTED = ("audio", "function_call", "prefix", "partial")
_ENDINGS_OF_A_CUT_CALL = ("", "}", '"}', '""}')


@dataclass
class _Turn:
    message: Message
    results: list[Message | None] = field(default_factory=list)
    """In the order of its calls."""
    strays: list[Message] = field(default_factory=list)
    """Results that follow it and name no call."""


def template_messages(messages: Messages, *, later_system: bool) -> list[Message]:
    """`later_system` is whether the template takes one. If not, it comes as the user's."""
    turns: list[_Turn] = []
    places: dict[str, list[tuple[_Turn, int]]] = {}
    for message in itertools.starmap(_checked, enumerate(messages)):
        if message["role"] == "tool" and turns:
            _file_result(message, places.get(message.get("tool_call_id", "")), turns[-1])
        elif len(turns) == 1 and turns[0].message["role"] == message["role"] == "system":
            turns[0].message["content"] += "\n\n" + message["content"]
        else:
            if turns and message["role"] == "system" and not later_system:
                message["role"] = "user"
            calls = message.get("tool_calls", [])
            turns.append(turn := _Turn(message, [None] * len(calls)))
            own: dict[str, list[tuple[_Turn, int]]] = {}
            for index, call in enumerate(calls):
                if call.get("id"):
                    own.setdefault(call["id"], []).append((turn, index))
            places |= own  # some clients use the same ids in every turn
    return [message for turn in turns for message in (turn.message, *_results(turn))]


def _checked(index: int, given: Mapping[str, Any]) -> Message:
    """A copy of the fields that templates read, without nulls."""
    try:
        if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
            raise OrtgdnError(f"its role must be one of {', '.join(_ROLES)}")
        for name in filter(given.get, ("images", "videos")):
            raise OrtgdnError(f"{name} is not supported: give them as parts of the content")
        for name in filter(given.get, _UNSUPPORTED):
            raise OrtgdnError(f"{name} is not supported")
        message = {name: given[name] for name in _FIELDS if given.get(name) is not None}
        for name, value in message.items():
            require_type(name, value, *_FIELDS[name])
        if "content" not in message and message["role"] != "assistant":
            raise OrtgdnError("content is missing")
        message["content"] = content_of(message.get("content", ""))
        if message["role"] in ("system", "developer") and not isinstance(message["content"], str):
            raise OrtgdnError("a system message cannot hold images or videos: make it a user's")
        if "tool_calls" in message:
            message["tool_calls"] = [_call(call) for call in message["tool_calls"]]
    except OrtgdnError as error:
        raise OrtgdnError(f"messages.{index}: {error}") from None
    return message | {"role": "system"} if message["role"] == "developer" else message


def _call(call: Mapping[str, Any]) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise OrtgdnError("each of its tool_calls must name its function")
    arguments = _arguments(function.get("arguments") or {})
    named = {"id": str(call["id"])} if call.get("id") else {}
    return named | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _arguments(given: Any) -> Any:
    """Any text will do, since a reply that was cut short comes back too."""
    if isinstance(given, Mapping):
        return given
    for ending in _ENDINGS_OF_A_CUT_CALL if isinstance(given, str) else ():
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(arguments := json.loads((given.strip() or "{}") + ending), dict):
                return json.loads(to_json(arguments))
    return {"arguments": given}


def _file_result(result: Message, places: list[tuple[_Turn, int]] | None, last: _Turn) -> None:
    if not places:
        last.strays.append(result)
        return
    turn, index = next(((t, i) for t, i in places if t.results[i] is None), places[-1])
    if earlier := turn.results[index]:
        earlier["content"] = concatenated([earlier["content"], "\n\n", result["content"]])
    else:
        turn.results[index] = result


def _results(turn: _Turn) -> list[Message]:
    """A call that has none gets an empty one, if a later call's would take its place."""
    results, strays = turn.results.copy(), turn.strays.copy()
    free = [index for index, result in enumerate(results) if result is None]
    named = [turn.message["tool_calls"][index].get("id") for index in free]
    for stray in strays if len(free) > 1 and all(named) else ():
        if unknown := stray.get("tool_call_id"):
            raise OrtgdnError(f"a result has the tool_call_id {unknown!r:.80}, which no call has")
    for index in free[: len(strays)]:
        results[index] = strays.pop(0)
    while results and results[-1] is None:
        results.pop()
    return [*(result or {"role": "tool", "content": ""} for result in results), *strays]
