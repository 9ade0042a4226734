"""Where in a prompt to save checkpoints. A state is valid only where it was saved, so these are
guesses at where later prompts will part from it."""

from ortgdn.engine.scheduling.batch import Seat

LEAST_GAIN = 64
"""A checkpoint within a prompt costs a step, so it must spare a later request this many tokens."""
_FORK_SLACK = 16
"""Two prompts often share a few more tokens by chance than the next one will."""


def mark(seat: Seat, position: int) -> None:
    """Ask for a checkpoint there, unless it gains too little on one before."""
    if not any(position - LEAST_GAIN < each <= position for each in (seat.computed, *seat.marks)):
        seat.marks.add(position)


def mark_prompt(seat: Seat, shared: int, long_prompt: int) -> None:
    """`shared` is the most leading tokens that the prompt has in common with a known one."""
    prompt, length, cached = seat.request.prompt_key, len(seat.request.tokens), seat.computed
    mark(seat, prompt.system_end)
    seat.marks |= {end for end in (prompt.question_end, prompt.reply_start) if end >= LEAST_GAIN}
    if shared >= cached + LEAST_GAIN:
        fork, count = min(shared, length - 1), len(seat.marks)
        mark(seat, fork)
        if len(seat.marks) > count and fork - cached >= 4 * LEAST_GAIN:
            seat.marks.add(fork - _FORK_SLACK)
    if length - cached >= long_prompt:
        mark(seat, length - 1)
    if all(each < length - _FORK_SLACK for each in seat.marks):
        seat.marks.add(length)
    seat.marks = {each for each in seat.marks if each > cached}
