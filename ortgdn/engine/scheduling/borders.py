"""The places in a chat prompt where a later prompt is likely to part from it."""

import re
from dataclasses import dataclass

from ortgdn.engine.scheduling.prefix_cache import TOKEN_BYTES, Key, key_of
from ortgdn.errors import OrtgdnError
from ortgdn.tokenizer import Tokenizer

_PROBE = "\N{SNOWMAN}"


@dataclass(frozen=True)
class Borders:
    """The tokens that a chat template puts between two messages."""

    before_user: Key = b""
    before_reply: Key = b""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Borders":
        roles = ("user", "assistant", "user")
        try:
            chat = tokenizer.render([{"role": role, "content": _PROBE} for role in roles])
        except OrtgdnError:  # without a template, only forks and ends are known
            return cls()
        found = re.search(f"{_PROBE}(.+){_PROBE}(.+){_PROBE}", chat, re.DOTALL)
        return cls(*(key_of(tokenizer.encode(found[i])) for i in (2, 1))) if found else cls()

    def first_message(self, key: Key) -> int:
        """Where the text after the system prompt starts, or 0."""
        return _end(self.before_user, key.find(self.before_user))

    def reply(self, key: Key) -> int:
        """Where the last reply starts, or 0. A template may rewrite what follows, such as the
        opening of its reasoning, once that reply is history."""
        return _end(self.before_reply, key.rfind(self.before_reply))


def _end(border: Key, start: int) -> int:
    found = border and start >= 0 and not start % TOKEN_BYTES
    return (start + len(border)) // TOKEN_BYTES if found else 0
