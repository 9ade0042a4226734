"""Where the text of a `<parameter=NAME>` ends, which is not always at the first closing tag.

Each reader passes on the text, and tells whether it is whole.
"""

from collections.abc import Callable

from ortgdn.chat.scanner import Ahead, Emit, Reading, Scanner

_CLOSER = "</parameter>"
VALUE_END = f"\n{_CLOSER}\n<"
"""As the templates write it, with the start of the next tag."""
CALL_ENDS = ("</function>", "</tool_call>", "<tool_call>", "")


def read_exact_value(scanner: Scanner, emit: Emit) -> Reading[bool]:
    """A value that a grammar spells."""
    while (ahead := (yield from scanner.until(emit, _CLOSER))).tag:
        if ahead.starts_line and (yield from scanner.sees("\n<", ahead.end)):
            emit(ahead.space[:-1])
            scanner.cut(ahead.end)
            return True
        emit(scanner.cut(ahead.end))
    scanner.cut(ahead.end)
    return False


def read_value(scanner: Scanner, emit: Emit, expected: Callable[[str], bool]) -> Reading[bool]:
    """A value that may hold the format's own tags, or lack its closing tag.

    It surely ends at a closing tag that ends a line and is followed by more of the call. From a tag
    at which it only might end, the text is held back. If a sure end comes that no tag in between
    has opened, all was text. If the reply ends first, so did the value, at that tag.

    `expected` tells whether the call may go on with the parameter of a name.
    """
    told: list[str] = []
    held: list[str] = []
    inner = False

    def add(text: str) -> None:
        if held:
            held.append(text)
        else:
            told.append(text)
            emit(text)

    while (ahead := (yield from scanner.until_tag(add))).tag:
        after = yield from scanner.peek(ahead.end)
        parameter_follows = after.name("parameter") is not None
        closes = ahead.tag == _CLOSER and (after.tag in CALL_ENDS or parameter_follows)
        doubled = ahead.tag == after.tag == _CLOSER and ahead.starts_line
        if not inner and (
            (closes and (ahead.starts_line or "\n" in after.space))
            or (doubled and "<parameter" not in "".join(told + held))
        ):
            emit("".join(held) + ahead.space.removesuffix("\n"))
            scanner.cut(ahead.end)
            return True
        name = ahead.name("parameter")
        sibling = name is not None and ahead.starts_line and expected(name)
        if not held and (closes or sibling or _might_end(ahead, after)):
            held.append("")
        if held and (closes or sibling or ahead.name("function") is not None):
            inner = sibling or parameter_follows
        add(scanner.cut(ahead.end))
    if scanner.finish != "stop":
        emit("".join(held))
        scanner.cut(ahead.end)
        return False
    scanner.put_back("".join(held))
    emit((yield from scanner.peek()).space.removesuffix("\n"))
    return True


def _might_end(ahead: Ahead, after: Ahead) -> bool:
    if ahead.tag in (_CLOSER, "</function>", "</tool_call>"):
        return ahead.starts_line or after.tag in CALL_ENDS
    if ahead.tag == "<tool_call>":
        return ahead.starts_line and after.name("function") is not None
    return ahead.starts_line and None not in (ahead.name("function"), after.name("parameter"))
