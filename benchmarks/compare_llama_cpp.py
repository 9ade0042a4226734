"""Time a CPU export and llama.cpp in turns, and print the medians in milliseconds.

The GGUF file must have the folder's geometry and weight format; the weights' values do not matter.
"""

import argparse
import json
import statistics
import subprocess
from collections import defaultdict

import ortgdn

PROMPT_TOKENS, STEPS = 512, 16


def time_ortgdn(generator: ortgdn.Generator, test: str) -> float:
    if test == "prefill":
        return generator.generate([[1] * PROMPT_TOKENS], max_new_tokens=1).seconds * 1e3
    run = generator.generate([[1]], max_new_tokens=1 + STEPS, stop_tokens=())
    return (run.seconds - run.results[0].time_to_first_token) / STEPS * 1e3


def time_llama_cpp(command: list[str], test: str) -> float:
    # A short test comes first. It warms up for the price of far less than a second prompt.
    prompts, steps = (f"16,{PROMPT_TOKENS}", "0") if test == "prefill" else ("0", f"2,{STEPS}")
    command = [*command, "-p", prompts, "-n", steps, "-r", "1", "--no-warmup", "-o", "json"]
    _, result = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return float(result["avg_ns"] / 1e6 / max(result["n_gen"], 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("gguf")
    parser.add_argument("--llama-bench", default="llama-bench", help="the program's path")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--test", choices=["prefill", "decode"], action="append")
    args = parser.parse_args()

    generator = ortgdn.Generator(args.folder, threads=args.threads, prefix_cache=False)
    command = [args.llama_bench, "-m", args.gguf, "-t", str(args.threads), "-fa", "1"]
    for test in args.test or ["prefill", "decode"]:
        time_ortgdn(generator, test)  # to warm up
        times = defaultdict(list)
        for _ in range(args.rounds):
            times["llama.cpp"].append(time_llama_cpp(command, test))
            times["ortgdn"].append(time_ortgdn(generator, test))
        theirs, ours = map(statistics.median, times.values())
        print(
            f"{test}: llama.cpp {theirs:.1f}, ortgdn {ours:.1f}, {theirs / ours:.2f}x", flush=True
        )


if __name__ == "__main__":
    main()
