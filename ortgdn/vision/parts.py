"""An image or a video among a message's parts, in any API's spelling."""

import json
from collections.abc import Mapping
from typing import Any

from ortgdn.errors import OrtgdnError

Part = dict[str, Any]
"""`type` is image or video, and the key of that name has the source. That is a form which chat
templates know. `max_pixels` and a video's `fps` may follow."""

_KINDS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
}
_LOW_DETAIL_PIXELS = 512 * 512
_UNSUPPORTED = (
    *("file_id", "min_pixels", "total_pixels", "resized_height", "resized_width"),
    *("nframes", "num_frames", "min_frames", "max_frames", "video_start", "video_end"),
)


def media_part(given: Any) -> Part | None:
    """None if it is neither an image nor a video."""
    if not isinstance(given, Mapping):
        return None
    named = given.get("type") or next((key for key in _KINDS if key in given), None)
    if not (kind := _KINDS.get(named) if isinstance(named, str) else None):
        return None
    fields = dict(given)
    for key in (f"{kind}_url", "source"):
        if isinstance(fields.get(key), Mapping):
            fields |= fields.pop(key)
    fields = {key: value for key, value in fields.items() if value is not None}
    for name in filter(fields.__contains__, _UNSUPPORTED):
        raise OrtgdnError(f"{name} is not supported in a part of type {named}")
    for key in ("data", "base64"):
        if isinstance(data := fields.get(key), str):
            fields[kind] = data if data.startswith("data:") else f"data:;base64,{data}"
    sources = [fields[key] for key in (kind, f"{kind}_url", "url", "path") if key in fields]
    if not sources:
        raise OrtgdnError(f"a part of type {json.dumps(named)} has no URL or data of its {kind}")
    if fields.get("detail") == "low":
        fields.setdefault("max_pixels", _LOW_DETAIL_PIXELS)
    options = {key: fields[key] for key in ("max_pixels", "fps") if key in fields}
    return {"type": kind, kind: sources[0], **options}
