"""How token rows divide into requests."""

from itertools import pairwise

from ortgdn.arrays import Array


def request_spans(tokens: int, batch: int, offsets: Array | None) -> list[slice]:
    """Each request's rows: between neighbouring `offsets`, or else an even share."""
    if offsets is not None:
        return [slice(int(start), int(stop)) for start, stop in pairwise(offsets)]
    return [slice(i * tokens // batch, (i + 1) * tokens // batch) for i in range(batch)]


def unpadded(span: slice, lengths: Array | None, request: int) -> slice:
    """Those of a request's rows that hold real tokens."""
    return span if lengths is None else slice(span.start, span.start + int(lengths[request]))


def captured(length: int, capacity: int, capture_count: Array | None, request: int) -> int:
    """How many leading tokens of a request go into its state update."""
    wanted = capacity if capture_count is None else int(capture_count[request])
    return max(0, min(wanted, length, capacity))


def state_row(state_slots: Array | None, request: int, rows: int) -> int | None:
    """The row of the states that a request owns, or None when its slot lies outside them."""
    slot = request if state_slots is None else int(state_slots[request])
    return slot if 0 <= slot < rows else None
