"""Times the scheduler alone, beside a full prefix cache: python benchmarks/scheduler_times.py"""

import random
import statistics
import time
from array import array

from ortgdn.engine.keys import PromptKey, key_of
from ortgdn.engine.request import Request
from ortgdn.engine.scheduling.scheduler import Limits, Scheduler

CHECKPOINTS, LENGTH, REPEATS = 512, 32768, 21


def request(tokens: list[int]) -> Request:
    key = PromptKey(key_of(tokens))
    return Request(tokens=tokens, prompt_length=len(tokens), prompt_key=key, limit=len(tokens) + 9)


def admission_ms(shared: int) -> float:
    """The cached prompts have so many tokens in common. Each new one continues one of them."""
    limits = Limits(lanes=32, prefill_chunk=4096, blocks=2**19, block_size=64, slots=1024)
    scheduler, chance = Scheduler(limits), random.Random(0)
    opening = chance.choices(range(200_000), k=LENGTH)
    prompts = [[*opening[:shared], i, *opening[shared + 1 :]] for i in range(CHECKPOINTS)]
    for prompt in prompts:
        [slot], blocks = scheduler.slots.take(1), array("i", scheduler.blocks.take(LENGTH // 64))
        scheduler.cache.add(b"", key_of(prompt), slot, blocks)
        scheduler.slots.release([slot])
        scheduler.blocks.release(blocks)
    times = []
    for prompt in prompts[:REPEATS]:
        new = request([*prompt, *range(200)])
        began = time.perf_counter()
        scheduler.waiting.append(new)
        scheduler.schedule({})
        times.append(time.perf_counter() - began)
        assert new.cached_tokens == LENGTH
        new.finish("error", "so that the cache stays as it is")
        scheduler.release(new)
    return statistics.median(times) * 1e3


if __name__ == "__main__":
    for shared in (0, LENGTH // 2, LENGTH - 64):
        print(f"{shared} tokens in common: {admission_ms(shared):.3f} ms to admit a request")
