"""Time the decode steps of several exports in turns, so that other load falls on all alike."""

import argparse
import statistics
import time

import ortgdn

ROUNDS, STEPS = 20, 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folders", nargs="+")
parser.add_argument("--threads", type=int, help="with 1, CPU time is measured")
args = parser.parse_args()

clock = time.process_time if args.threads == 1 else time.perf_counter
options = {"threads": args.threads, "lanes": 1, "kv_tokens": 1024, "prefix_cache": False}
engines = {folder: ortgdn.Engine(folder, **options) for folder in args.folders}
times = {folder: [] for folder in engines}
for engine in engines.values():
    engine.add(list(range(32)), max_new_tokens=512, stop_tokens=())
for _ in range(ROUNDS):
    for folder, engine in engines.items():
        engine.step()  # the prompt, or a step beside the last engine's spinning threads
        for _ in range(STEPS):
            start = clock()
            engine.step()
            times[folder].append(clock() - start)
for folder, seconds in times.items():
    print(f"{folder}: {1e3 * statistics.median(seconds):.1f} ms")
