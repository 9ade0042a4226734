"""The terminal of `ortgdn chat`. Answers go to the standard output, and all else to the error's."""

import contextlib
import io
import os
import re
import signal
import sys

from ortgdn.chat.conversation import Conversation
from ortgdn.cli.output import err, printable
from ortgdn.errors import OrtgdnError

_END = "Ctrl-Z" if sys.platform == "win32" else "Ctrl-D"
_HELP = (
    f"Ctrl-C stops a reply, /clear forgets, /exit or {_END} leaves. End a line with \\ to go on. "
    "/image FILE and /video FILE add to your next message."
)


class _Cancelled(Exception):
    """Ctrl-C at the prompt. SIGTERM raises `KeyboardInterrupt`, which ends the chat."""


def talk(conversation: Conversation) -> None:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # gives `input` its editing and history

            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
        _note(_HELP)
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    while True:
        if interactive:
            signal.signal(signal.SIGINT, _cancel)
        try:
            match (text := _read(interactive)).strip():
                case "/exit" | "/quit":
                    return
                case "/clear":
                    conversation.history.clear()
                    conversation.attached.clear()
                case "/help":
                    _note(_HELP)
                case "":
                    pass
                case line if found := re.fullmatch(r"/(image|video)(?: +(.+))?", line):
                    _attach(conversation, found[1], found[2])
                case _:
                    _answer(conversation, text)
        except EOFError:
            if interactive:
                _note("")
            return
        except _Cancelled:
            _note("")


def _read(interactive: bool) -> str:
    lines = [input("> " if interactive else "").removesuffix("\r")]
    while lines[-1].endswith("\\"):
        lines[-1:] = lines[-1][:-1], input(". " if interactive else "").removesuffix("\r")
    return "\n".join(lines)


def _attach(conversation: Conversation, kind: str, typed: str | None) -> None:
    """A terminal puts a file that is dropped on it in quotes, or escapes its spaces."""
    try:
        if not typed:
            raise OrtgdnError(f"give a file or a URL, as in /{kind} FILE")
        source = re.sub(r"""^(['"])(.*)\1$""", r"\2", typed).replace("\\ ", " ")
        conversation.attach(kind, os.path.expanduser(source))  # noqa: PTH111 (it may be a URL)
    except OrtgdnError as error:
        if not sys.stdin.isatty():
            raise
        _note(f"error: {error}")


def _answer(conversation: Conversation, text: str) -> None:
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        try:
            conversation.begin(text)
        except OrtgdnError as error:
            if not sys.stdin.isatty():
                raise
            _note(f"error: {error}")
            return
        # An exception in the middle of a step would cost the engine its prefix cache.
        signal.signal(signal.SIGINT, lambda *_: conversation.interrupt())
        _show_reply(conversation)
    finally:
        signal.signal(signal.SIGINT, before)
    request = conversation.request
    if request.finish_reason != "stop":
        reasons = {"abort": "stopped", "length": f"cut after {len(request.new_tokens)} tokens"}
        _note(f"[{request.error or reasons[str(request.finish_reason)]}]")


def _show_reply(conversation: Conversation) -> None:
    reasoning = False
    for delta in conversation.reply():
        if delta.reasoning:
            _note(("" if reasoning else "[reasoning]\n") + delta.reasoning, end="")
            reasoning = True
        if delta.content:
            if reasoning:
                _note("\n[answer]")
                reasoning = False
            print(printable(delta.content), end="", flush=True)
    print(flush=True)


def _note(text: str, end: str = "\n") -> None:
    err.print(printable(text), style="dim", end=end, soft_wrap=True)


def _cancel(*_: object) -> None:
    raise _Cancelled
