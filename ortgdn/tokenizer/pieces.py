"""Encoding a text a piece at a time, since a tokenizer takes hundreds of bytes for each token."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ortgdn.errors import OrtgdnError

_CHARACTERS_A_CHUNK, _CHARACTERS_A_PIECE = 2**12, 2**16
_LAST_BORDER = re.compile(r"(?s:.*)[^\W\d_](?=[ \n])")


def pieces(chunks: Iterable[str], size: int) -> Iterator[str]:
    """The same text, in pieces of about `size` characters.

    They end before a space that follows a letter, where byte-level split rules cut too. Where
    there is none, they end with a chunk, which may change a token or two.
    """
    rest = ""
    for chunk in chunks:
        rest += chunk
        if len(rest) > size:
            cut = found.end() if (found := _LAST_BORDER.match(rest)) else len(rest)
            yield rest[:cut]
            rest = rest[cut:]
    if rest:
        yield rest


def pieces_in(file: Path, size: int) -> Iterator[str]:
    """The `pieces` of a UTF-8 file, whatever ends its lines."""
    try:
        with file.open(encoding="utf-8-sig") as stream:
            yield from pieces(iter(lambda: stream.read(size), ""), size)
    except UnicodeDecodeError as error:
        raise OrtgdnError(f"{file} is not UTF-8 text: save it as that") from error


def pieces_of(text: str) -> Iterator[str]:
    starts = range(0, len(text), _CHARACTERS_A_CHUNK)
    return pieces((text[at : at + _CHARACTERS_A_CHUNK] for at in starts), _CHARACTERS_A_PIECE)
