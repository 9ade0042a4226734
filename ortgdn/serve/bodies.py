"""Reading a request's body within the server's limits."""

import re
import string

from fastapi import Request

from ortgdn.serve.errors import ApiError

MOST_BODY_BYTES, MOST_BYTES_WITH_IMAGES = 4 * 2**20, 64 * 2**20
_BASE64 = f"{string.ascii_letters}{string.digits}+/".encode()
_MAY_HAVE_MEDIA = re.compile(rb'"(?:input_)?(?:image|video)(?:_url)?"|\\u00[5-7]')
"""The escapes could spell those names too."""


class BodyReader:
    """`most` is the operator's limit. By default a model that `sees` gets room for photos, but
    only for the letters of base64: JSON's punctuation takes far more memory once it is parsed."""

    def __init__(self, most: int | None, *, sees: bool) -> None:
        self.most = most or (MOST_BYTES_WITH_IMAGES if sees else MOST_BODY_BYTES)
        self._most_others = most or MOST_BODY_BYTES
        self._sees = sees

    async def __call__(self, request: Request) -> bytes:
        too_large = ApiError(413, f"the body is over the limit of {self.most} bytes")
        if int(request.headers.get("content-length", 0)) > self.most:
            raise too_large
        chunks, size, counted, others = [], 0, 0, 0
        async for chunk in request.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > self.most:
                raise too_large
            if size > self._most_others:
                others += sum(len(each.translate(None, _BASE64)) for each in chunks[counted:])
                counted = len(chunks)
            if others > self._most_others:
                raise ApiError(
                    413, f"the body is over the limit of {self._most_others} bytes, images aside"
                )
        return b"".join(chunks)

    def has_media(self, data: bytes) -> bool:
        """It may err toward yes."""
        return self._sees and (len(data) > MOST_BODY_BYTES or bool(_MAY_HAVE_MEDIA.search(data)))
