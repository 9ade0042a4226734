"""The places in a chat prompt where a later prompt is likely to part from it."""

import re
from dataclasses import dataclass

from ortgdn.engine.keys import ENTRY, Key, key_of
from ortgdn.errors import OrtgdnError
from ortgdn.tokenizer import Tokenizer

_PROBE = "\N{SNOWMAN}"


@dataclass(frozen=True)
class Landmarks:
    """Finds them by the tokens that a chat template puts between two messages. 0 is nowhere."""

    before_user: Key = b""
    before_reply: Key = b""
    before_result: Key = b""
    """Of a tool. Templates often write it as a user's message with a tag."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Landmarks":
        before_reply, before_user = _borders(tokenizer, "user")
        before_result = _borders(tokenizer, "tool")[1].rstrip()  # a space may join what follows
        texts = (before_user, before_reply, before_result)
        return cls(*(key_of(tokenizer.encode(text)) for text in texts))

    def system_end(self, key: Key) -> int:
        """Where the text after the system prompt starts."""
        return _end(self.before_user, key.find(self.before_user))

    def question_end(self, key: Key) -> int:
        """Where the first reply to the user's last message starts. The next question makes a
        template drop the reasoning of that reply, and of all tool rounds since."""
        start, tagged = key.rfind(self.before_user), len(self.before_result) > len(self.before_user)
        while start > 0 and tagged and key.startswith(self.before_result, start):
            start = key.rfind(self.before_user, 0, start)
        return _end(self.before_reply, key.find(self.before_reply, max(start, 0)))

    def reply_start(self, key: Key) -> int:
        """Where the last reply starts. A template may rewrite what follows, such as the opening of
        its reasoning, once that reply is history."""
        return _end(self.before_reply, key.rfind(self.before_reply))


def _borders(tokenizer: Tokenizer, role: str) -> tuple[str, str]:
    """The text before an assistant's message, and before one of `role` that follows it."""
    roles = dict.fromkeys((role, "user"))  # a last question makes the reply history
    messages = [{"role": each, "content": _PROBE} for each in ("user", "assistant", *roles)]
    try:
        found = re.search(f"{_PROBE}(.+?){_PROBE}(.+?){_PROBE}", tokenizer.render(messages), re.S)
    except OrtgdnError:  # there is no template, or it does not take the role
        found = None
    return (found[1], found[2]) if found else ("", "")


def _end(border: Key, start: int) -> int:
    found = border and start >= 0 and not start % ENTRY
    return (start + len(border)) // ENTRY if found else 0
