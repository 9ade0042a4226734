"""Reads text and tags from a reply that comes in pieces.

Its methods wait until they are sure, so nothing built on them depends on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
"""Yields when it needs more text."""
Emit = Callable[[str], None]

SPACE = " \t\r\n"
NAME = r"[^<>\n]{0,256}"
"""Of a function or a parameter, in its tag."""
_SPACES = re.compile(f"[{SPACE}]*")
_TAG = re.compile(rf"</?[\w:-]{{1,40}}(?:={NAME})?>")
_BEGUN_TAG = re.compile(rf"</?(?:[\w:-]{{1,40}}(?:={NAME})?)?\Z")


class Ahead(NamedTuple):
    """What comes next."""

    space: str
    tag: str
    """A tag, or else one character. Empty at the end of the reply."""
    end: int

    @property
    def starts_line(self) -> bool:
        return self.space.endswith("\n")

    def name(self, kind: str) -> str | None:
        """NAME, if this is `<kind=NAME>`."""
        return self.tag[len(kind) + 2 : -1] if self.tag.startswith(f"<{kind}=") else None


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        """Received, and not yet accounted for."""
        self.finish: str | None = None
        """Why the reply ended, once it has."""

    def cut(self, length: int) -> str:
        start, self.text = self.text[:length], self.text[length:]
        return start

    def put_back(self, text: str) -> None:
        self.text = text + self.text

    def peek(self, start: int = 0) -> Reading[Ahead]:
        while True:
            text, at = self.text, _SPACES.match(self.text, start).end()  # type: ignore[union-attr]
            if found := _TAG.match(text, at):
                return Ahead(text[start:at], found[0], found.end())
            if self.finish or (at < len(text) and not _BEGUN_TAG.match(text, at)):
                return Ahead(text[start:at], text[at : at + 1], at + 1)
            yield

    def until_tag(self, emit: Emit) -> Reading[Ahead]:
        """Pass on the text before the next tag, or the end, less the white space before that."""
        while True:
            text = self.text
            found = "<" in text and (
                _TAG.search(text) or (not self.finish and _BEGUN_TAG.search(text))
            )
            emit(self.cut(len((text[: found.start()] if found else text).rstrip(SPACE))))
            if self.finish or (found and found.re is _TAG):
                return (yield from self.peek())
            yield

    def until(self, emit: Emit, *tags: str) -> Reading[Ahead]:
        """As `until_tag`, but other tags are text."""
        while (ahead := (yield from self.until_tag(emit))).tag and ahead.tag not in tags:
            emit(self.cut(ahead.end))
        return ahead

    def rest(self, emit: Emit) -> Reading[None]:
        while True:
            emit(self.cut(len(self.text)))
            if self.finish:
                return
            yield

    def sees(self, text: str, start: int = 0) -> Reading[bool]:
        while (
            not self.finish
            and len(self.text) - start < len(text)
            and text.startswith(self.text[start:])
        ):
            yield
        return self.text.startswith(text, start)

    def take(self, text: str) -> Reading[bool]:
        return (yield from self.sees(text)) and bool(self.cut(len(text)))

    def skip_newlines(self) -> Reading[None]:
        while (yield from self.take("\n")):
            pass
