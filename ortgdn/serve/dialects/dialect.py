"""What the server asks of an API."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeVar

from ortgdn.chat.assistant import Assistant
from ortgdn.chat.parser import Delta
from ortgdn.chat.reply import Reply
from ortgdn.engine.engine import Engine
from ortgdn.serve.dialects.body import Body, Json
from ortgdn.serve.errors import ApiError
from ortgdn.serve.store import Store
from ortgdn.serve.vocabulary import Vocabulary

_B = TypeVar("_B", bound=Body)
_KINDS = {401: "authentication_error", 429: "rate_limit_error"}


@dataclass(frozen=True)
class Site:
    """What all calls share."""

    engine: Engine
    assistant: Assistant
    vocabulary: Vocabulary
    store: Store
    name: str
    any_name: bool

    def parse(self, kind: type[_B], data: bytes) -> _B:
        body = kind.parse(data)
        if body.model:
            self.require_model(body.model)
        return body

    def require_model(self, name: str) -> None:
        if name != self.name and not self.any_name:
            problem = f"there is no model {name:.200}: this server has {self.name}"
            raise ApiError(404, problem, param="model", code="model_not_found")


class Dialect(ABC):
    """One call, from its body to its last event. Any thread may make it."""

    KEEP_ALIVE = b": keep-alive\n\n"
    replies: list[Reply]
    stream: bool
    slow = False
    """Whether spelling its replies would hold up the event loop."""

    @abstractmethod
    def __init__(self, site: Site, data: bytes) -> None: ...

    @abstractmethod
    def whole(self) -> Json:
        """The response, once all replies have ended."""

    def opening(self) -> bytes:
        """The events that need no token."""
        return b""

    @abstractmethod
    def events(self, reply: Reply, delta: Delta) -> bytes:
        """For what `reply` has just read."""

    @abstractmethod
    def ending(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """In place of the ending."""

    @staticmethod
    def refusal(error: ApiError) -> Json:
        """The body of an error, by default in OpenAI's format."""
        kind = _KINDS.get(
            error.status, "server_error" if error.status >= 500 else "invalid_request_error"
        )
        return {
            "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
        }


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
