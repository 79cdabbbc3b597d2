"""What /metrics reports, for Prometheus."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
# Each one's field of `Model.info`, and its meaning.
_GAUGES = {
    "requests_running": ("running", "Sequences that have room in the cache."),
    "requests_waiting": ("waiting", "Sequences that wait for room."),
    "cache_used_bytes": ("used_cache_bytes", "Held by sequences and by remembered prefixes."),
    "cache_budget_bytes": ("cache_bytes", "The most that the cache may hold."),
    "steps": ("steps", "Batches that have been run."),
    "drafted_tokens": ("drafted", "Tokens that speculation has guessed."),
    "accepted_tokens": ("accepted", "Those that it guessed right."),
}


class Metrics:
    def __init__(self, info: Callable[[], dict[str, Any]]) -> None:
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "plait", "registry": self.registry}
        ProcessCollector(registry=self.registry)
        for name, (field, meaning) in _GAUGES.items():
            Gauge(name, meaning, **own).set_function(lambda field=field: info()[field])  # type: ignore[misc]
        self.requests = Counter("requests", "By how they ended.", ["outcome"], **own)
        self.prompt_tokens = Counter("prompt_tokens", "Of all requests.", **own)
        self.cached_tokens = Counter("cached_tokens", "Of those, from the prefix cache.", **own)
        self.completion_tokens = Counter("completion_tokens", "Generated.", **own)
        self.first_token = Histogram(
            "first_token_seconds", "From a request to its first token.", buckets=_SECONDS, **own
        )
        self.duration = Histogram(
            "request_seconds", "From a request to its end.", buckets=_SECONDS, **own
        )
