"""Requests join and leave a running batch.

python examples/engine_loop.py MODEL_FOLDER
"""

import argparse

import ortgdn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", help="from `ortgdn export`")
args = parser.parse_args()

engine = ortgdn.Engine(args.folder)
opening = (
    "These requests begin alike, so that the later ones skip what the first has computed. " * 2
)
first = engine.add(opening + "One", max_new_tokens=200, stop_tokens=())
late = [opening + word for word in ("Two", "Three")]

while engine.busy:
    for update in engine.step():
        if (request := update.request).finish_reason:
            print(f"{request.finish_reason}: {request.cached_tokens} cached, {request.text!r:.50}")
    if late:
        engine.add(late.pop(), max_new_tokens=20, temperature=0.8, top_p=0.9, stop_tokens=())
    if len(first.new_tokens) >= 40:
        engine.abort(first)
