"""The bytes that a path or a URL stands for, as far as its sender may have them."""

import base64
import itertools
import math
import os
import re
import time
import urllib.parse
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortgdn.errors import OrtgdnError

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+):", re.IGNORECASE)
"""One letter would be a drive."""
_HOST = re.compile(r"([\w.-]+|\[[0-9a-f:.]+\])(:\d+)?", re.ASCII)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SECONDS_TO_FETCH = 30
"""For a host to answer, and for all of a stranger's downloads to start their last piece."""
_AS_DATA = "send it as a data URL, such as data:image/png;base64,..."


@dataclass(frozen=True, kw_only=True)
class Access:
    """What a stranger may name besides data URLs. By default that is nothing."""

    folder: Path | None = None
    """With its links resolved."""
    hosts: Collection[str] = ()
    """Each as a URL spells it, in lower case: with its port, if the URL has one."""
    most_bytes: int = 0
    """Of all the files and downloads of one prompt."""

    @classmethod
    def of(
        cls, folder: str | os.PathLike[str] | None, hosts: Collection[str], most_bytes: int
    ) -> "Access":
        """From what an operator typed."""
        if folder is not None and not (folder and Path(folder).is_dir()):
            raise OrtgdnError(f"the media folder {folder} is not a folder")
        hosts = [host.lower() for host in ([hosts] if isinstance(hosts, str) else hosts)]
        for host in itertools.filterfalse(_HOST.fullmatch, hosts):
            raise OrtgdnError(f"{host} is no host: give one like example.com or localhost:9000")
        home = Path(folder).resolve() if folder else None
        return cls(folder=home, hosts=hosts, most_bytes=most_bytes)


class Reader:
    """For the sources of one prompt. Without an `access`, they are the caller's own."""

    def __init__(self, access: Access | None = None) -> None:
        self._access, self._bytes = access, 0
        self._deadline = time.monotonic() + _SECONDS_TO_FETCH if access else math.inf

    def __call__(self, source: Any) -> bytes:
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        if not isinstance(source, str | os.PathLike):
            raise OrtgdnError(f"it is of type {type(source).__name__}: give a URL, a path or bytes")
        scheme = _SCHEME.match(source) if isinstance(source, str) else None
        try:
            match scheme and scheme[1].lower():
                case "data":
                    return _decoded(str(source))
                case "http" | "https":
                    return self._fetch(str(source))
                case "file":
                    from urllib.request import url2pathname

                    return self._read(Path(url2pathname(urllib.parse.urlsplit(str(source)).path)))
                case _:
                    return self._read(Path(source))
        except (OSError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise OrtgdnError(f"cannot read {source!s:.200} ({cause!s:.200})") from error

    def _read(self, path: Path) -> bytes:
        if access := self._access:
            if access.folder is None:
                raise OrtgdnError(
                    f"the server reads no files: {_AS_DATA}, or start it with --media-dir"
                )
            # The first test touches no file: on Windows, even a look at a share is a connection.
            path = Path(os.path.normpath(access.folder / path))
            inside = path.anchor == access.folder.anchor
            if not (inside and (path := path.resolve()).is_relative_to(access.folder)):
                raise OrtgdnError(f"the file is not under the server's --media-dir: {_AS_DATA}")
            if not path.is_file():
                raise OrtgdnError("the server's --media-dir has no such file")
            self._count(path.stat().st_size)
        return path.read_bytes()

    def _fetch(self, url: str) -> bytes:
        import http.client
        import urllib.request

        allowed = self._allowed

        class Redirects(urllib.request.HTTPRedirectHandler):
            def redirect_request(self, *arguments: Any) -> Any:
                arguments[1].close()  # or its body would be read, whatever its size
                allowed(arguments[-1])
                return super().redirect_request(*arguments)

        opener, pieces = urllib.request.build_opener(Redirects), []
        opener.addheaders = [("User-Agent", "ortgdn")]
        try:
            with opener.open(allowed(url), timeout=_SECONDS_TO_FETCH) as response:
                while piece := response.read1(2**20):
                    self._count(len(piece))
                    pieces.append(piece)
                    if time.monotonic() > self._deadline:
                        raise TimeoutError(f"the downloads took over {_SECONDS_TO_FETCH} seconds")
        except http.client.HTTPException as error:
            raise OSError(type(error).__name__) from error
        return b"".join(pieces)

    def _allowed(self, url: str) -> str:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https"):
            raise ValueError("it leads to a URL that is not http or https")
        if self._access and parts.netloc.lower() not in self._access.hosts:
            raise OrtgdnError(
                f"the server fetches nothing from {parts.netloc!r:.100}: {_AS_DATA}, or start it "
                "with --media-host"
            )
        return url

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._access and self._bytes > self._access.most_bytes:
            raise OrtgdnError(
                f"the files and downloads are over the limit of {self._access.most_bytes} bytes"
            )


def _decoded(url: str) -> bytes:
    """Encoders may break lines, drop the padding, or use the alphabet for URLs."""
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise OrtgdnError(f"its data URL is not in base64: {_AS_DATA}")
    try:
        letters = text.encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError as error:
        raise OrtgdnError("its data URL is not valid base64") from error
