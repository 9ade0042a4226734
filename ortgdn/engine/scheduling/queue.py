"""The requests that wait. No operation takes longer when there are more of them."""

from collections import OrderedDict
from collections.abc import Iterable

from ortgdn.engine.request import Request

_Group = dict[Request, None]


class Queue:
    """A request waits in line, or apart until a running one has computed its prompt's start."""

    def __init__(self) -> None:
        self.line: OrderedDict[Request, int] = OrderedDict()
        """With how often each has been overtaken."""
        self.changed = False
        """Whether a request may start that could not when the scheduler last looked."""
        self._followers: dict[Request, dict[int, _Group]] = {}
        self._groups: dict[Request, _Group] = {}

    def __len__(self) -> int:
        return len(self.line) + len(self._groups)

    def append(self, request: Request) -> None:
        self.line[request], self.changed = 0, True

    def prepend(self, requests: Iterable[Request]) -> None:
        for request in reversed(list(requests)):
            self._groups.pop(request, None)
            self.append(request)
            self.line.move_to_end(request, last=False)

    def remove(self, request: Request) -> None:
        """If it waits."""
        self.line.pop(request, None)
        self._groups.pop(request, {}).pop(request, None)
        self.changed = True

    def follow(self, request: Request, leader: Request, position: int) -> None:
        """Take a request out of the line until `leader` has come so far."""
        del self.line[request]
        group = self._followers.setdefault(leader, {}).setdefault(position, {})
        group[request], self._groups[request] = None, group

    def reached(self, leader: Request, position: int) -> None:
        self.prepend(self._followers.get(leader, {}).pop(position, ()))
        self.changed = True

    def left(self, leader: Request) -> None:
        """A running request has given up its lane and its memory."""
        self.prepend(each for group in self._followers.pop(leader, {}).values() for each in group)
        self.changed = True
