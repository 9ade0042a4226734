"""What a drafter is told of each request."""

from ortgdn.engine.request import FinishReason, Request

__all__ = ["FinishReason", "Request"]
