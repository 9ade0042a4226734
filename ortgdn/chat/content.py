"""A message's content: its text, or a list of parts if images or videos stand among that."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

from ortgdn.errors import OrtgdnError
from ortgdn.vision.parts import Part, media_part

Content = str | list[Part]
"""No two parts of text follow one another, so that no control token can be spelled across two."""


def content_of(given: Any) -> Content:
    """Of a string, or of a list of parts in any API's spelling."""
    if isinstance(given, str):
        return given
    if not isinstance(given, list):
        raise OrtgdnError("content must be text, or a list of parts")
    return concatenated([media] if (media := media_part(part)) else _text(part) for part in given)


def concatenated(contents: Iterable[Content]) -> Content:
    pieces = (
        piece
        for content in contents
        for piece in (
            [content] if isinstance(content, str) else (p.get("text", p) for p in content)
        )
    )
    parts: list[Part] = []
    for is_text, run in itertools.groupby(filter(None, pieces), lambda p: isinstance(p, str)):
        given: list[Any] = list(run)
        parts += [{"type": "text", "text": "".join(given)}] if is_text else given
    plain = all(part["type"] == "text" for part in parts)
    return "".join(part["text"] for part in parts) if plain else parts


def take_media(messages: Iterable[dict[str, Any]]) -> list[Part]:
    """Their images and videos, in order. Only the kinds stay, so no template sees a source."""
    media = []
    for message in messages:
        if isinstance(parts := message["content"], list):
            media += [part for part in parts if "text" not in part]
            message["content"] = [p if "text" in p else {"type": p["type"]} for p in parts]
    return media


def _text(part: Any) -> str:
    kind = part.get("type", "text") if isinstance(part, Mapping) else None
    key = "text" if kind in ("input_text", "output_text") else kind
    if key not in ("text", "refusal") or not isinstance(part.get(key), str):
        raise OrtgdnError(
            f"a part of type {json.dumps(kind):.40} has no text, image or video, and no audio or "
            "files can be read"
        )
    return str(part[key])
