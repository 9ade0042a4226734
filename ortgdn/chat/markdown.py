"""Whether a text has stopped inside Markdown code, where a call is only shown."""

import re

_SPAN = re.compile(r"(?<!`)(`++).+?(?<!`)\1(?!`)")
_MARGIN = r"^[\s>*+-]*+(?:\d+[.)]\s++)?"
_OPENING = re.compile(rf"{_MARGIN}(?:(~{{3,}}+)|(`{{3,}}+)[^`]*$)|(?<!`)(`{{3,}}+)\w*+\s*$")
"""Models also open a fence at the end of a sentence."""
_INDENT = re.compile(r"(?: {4}|\t)\s*$")


class Markdown:
    def __init__(self) -> None:
        self._fence = ""
        self._line = ""

    def add(self, text: str) -> None:
        *whole, last = text.split("\n")
        for line in whole:
            self._fence, self._line = _fence_after(self._fence, self._line + line), ""
        self._line += last

    @property
    def at_line_start(self) -> bool:
        return not self._line

    def in_code(self, space: str) -> bool:
        """After `space` more: in a fence, between backticks, or in an indented block."""
        fence, line = self._fence, self._line + space
        if "\n" in space:
            fence, line = _fence_after(fence, self._line), space.rpartition("\n")[2]
        if fence:
            return bool(_fence_after(fence, line))
        return "`" in _SPAN.sub("", line) or bool(_INDENT.match(line))


def _fence_after(fence: str, line: str) -> str:
    if fence:
        return "" if line.rstrip().endswith(fence) else fence
    found = _OPENING.search(_SPAN.sub("-", line))
    return "".join(found.groups("")) if found else ""
