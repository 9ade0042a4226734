"""Who may use the server: clients that have its key, and pages of its origins."""

import hashlib
import hmac
import re
from collections.abc import Mapping, Sequence

from ortgdn.errors import OrtgdnError
from ortgdn.serve.errors import ApiError

_ORIGIN = re.compile(r"\*|[a-z][\w+.-]*://[^/\s]+")


class ApiKey:
    def __init__(self, key: str) -> None:
        if not key.strip():
            raise OrtgdnError("the API key is empty: give one, or leave the option out")
        self._digest = _digest(key.strip().encode())

    def require(self, headers: Mapping[str, str]) -> None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        digests = (_digest(key.strip().encode("latin-1")) for key in keys)
        if not any(hmac.compare_digest(digest, self._digest) for digest in digests):
            raise ApiError(401, "the API key is wrong or missing", code="invalid_api_key")


def origins_of(given: Sequence[str]) -> list[str]:
    """As browsers send them."""
    origins = [
        origin.lower().removesuffix("/")
        for origin in ([given] if isinstance(given, str) else given)
    ]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise OrtgdnError(
                f"{origin} is no origin: give a scheme and a host, as in http://localhost:3000"
            )
    return origins


def _digest(key: bytes) -> bytes:
    """Comparing digests hides the key's length too."""
    return hashlib.sha256(key).digest()
