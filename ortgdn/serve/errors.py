"""Refusals and failures, which each dialect spells in its own way."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from ortgdn.chat.assistant import TemplateRefusalError
from ortgdn.chat.prompt import HugePromptError
from ortgdn.errors import ContextFull, OrtgdnError


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def as_api_error(request: Request, error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ContextFull():  # clients that shorten their history go by the first words
            count = f"over {error.context}" if isinstance(error, HugePromptError) else error.tokens
            problem = (
                f"prompt is too long: {count} tokens > {error.context - 1} maximum, which leaves "
                f"no room in the context length of {error.context}: {error.remedy}"
            )
            return ApiError(400, problem, code="context_length_exceeded")
        case TemplateRefusalError():
            return ApiError(400, str(error), param="messages")
        case OrtgdnError():
            return ApiError(400, str(error))
        case HTTPException():
            route = f"{request.method} {request.scope['path']:.200}"
            return ApiError(error.status_code, f"{error.detail}: {route}")
        case ClientDisconnect():
            return ApiError(499, "the client has left")
    return ApiError(500, "the server failed: see its log")
