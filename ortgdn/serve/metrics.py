"""What /metrics reports."""

import dataclasses
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ortgdn.engine.engine import Engine
from ortgdn.engine.request import Request

_SECONDS = [float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 2.5, 5)]
_STATISTICS = {
    "running": ("requests_running", "Requests that hold a lane"),
    "waiting": ("requests_waiting", "Requests that wait for a lane"),
    "steps": ("steps_total", "Runs of the model"),
    "preemptions": ("preemptions_total", "Requests sent back to the queue for lack of blocks"),
    "checkpoints": ("checkpoints", "States in the prefix cache"),
    "blocks": ("kv_blocks", "Blocks of the KV cache"),
    "used_blocks": ("kv_blocks_used", "Blocks held by requests and checkpoints"),
    "slots": ("state_slots", "Slots for recurrent states"),
    "used_slots": ("state_slots_used", "Slots held by requests and checkpoints"),
}


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.generated = self._counter("generated_tokens", "Tokens generated")
        self.errors = self._counter("errors", "Calls answered with an error", "status")
        self.first_token = self._histogram("first_token", "From arrival to the first token")
        self._requests = self._counter("requests", "Requests that have ended", "finish_reason")
        self._prompt = self._counter("prompt_tokens", "Prompt tokens of requests that have ended")
        self._cached = self._counter("cached_tokens", "Those that the prefix cache spared")
        self._token = self._histogram("token", "A request's mean time for each later token")
        self._request = self._histogram("request", "From arrival to the last token")

    def finished(self, request: Request, reason: str, decoding: float, seconds: float) -> None:
        """`decoding` is the time from the first token, and `seconds` that from the arrival."""
        self._requests.labels(reason).inc()
        self._prompt.inc(request.prompt_length)
        self._cached.inc(request.cached_tokens)
        self._request.observe(seconds)
        if (later := len(request.tokens) - request.prompt_length - 1) > 0:
            self._token.observe(decoding / later)

    def collect(self) -> Iterator[Metric]:
        statistics = dataclasses.asdict(self._engine.statistics())
        for key, (name, text) in _STATISTICS.items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"ortgdn_{name}", text, statistics[key])

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"ortgdn_{name}", text, labels, registry=self.registry)

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"ortgdn_{name}_seconds", text, buckets=_SECONDS, registry=self.registry)
