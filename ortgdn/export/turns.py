"""The text that a chat template puts around the turns of a plain chat."""

from typing import Any

from ortgdn.tokenizer import Tokenizer

_QUESTION, _REPLY = "\ue000question\ue000", "\ue000reply\ue000"
_CHAT = (("user", _QUESTION), ("assistant", _REPLY), ("user", _QUESTION))


def around_question(tokenizer: Tokenizer, **variables: Any) -> tuple[str, str]:
    """What comes before the first question, and between it and its reply."""
    before, _, after = _rendered(tokenizer, 1, variables).partition(_QUESTION)
    return before, after


def after_reply(tokenizer: Tokenizer, **variables: Any) -> str:
    """What comes between a reply and the next question."""
    return _rendered(tokenizer, 3, variables).partition(_REPLY)[2].partition(_QUESTION)[0]


def _rendered(tokenizer: Tokenizer, turns: int, variables: dict[str, Any]) -> str:
    messages = [{"role": role, "content": text} for role, text in _CHAT[:turns]]
    return tokenizer.render(messages, **variables)
