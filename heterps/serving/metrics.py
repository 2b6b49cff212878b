"""What Prometheus scrapes. docs/serving.md lists it."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, core
from prometheus_client.registry import Collector

from heterps.serving.tables import Tables

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0)
_LABELS = ("protocol", "operation", "model", "status")
_COUNTERS = {
    "batches": "Times that the tables were read, for one lookup or many",
    "keys": "Keys whose rows were looked for",
    "missing_keys": "Of those, the ones with no row",
    "versions_applied": "Versions that were taken from the watched folder",
    "versions_refused": "Checkpoints and deltas there that were not",
    "repeated_writes": "Retries that were not applied again",
    "saves": "Saves that were completed",
    "failed_saves": "Saves that were not",
}


class Metrics(Collector):
    """The counts are plain numbers, each with one writer at a time. The library's own take a lock
    for each change, which costs a small request several percent.
    """

    batches = keys = missing_keys = versions_applied = versions_refused = 0
    repeated_writes = saves = failed_saves = 0
    saving = False

    def __init__(self, tables: Tables) -> None:
        self._tables, self.registry = tables, CollectorRegistry()
        self._requests: dict[tuple[object, ...], list[float]] = defaultdict(
            lambda: [0] * (len(_SECONDS) + 2)  # The buckets, and then the sum.
        )
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def add_request(self, labels: tuple[str, str, str, int], seconds: float) -> None:
        series = self._requests[labels]
        series[bisect_left(_SECONDS, seconds)] += 1
        series[-1] += seconds

    def show(self, name: str, meaning: str, value: Callable[[], float]) -> None:
        Gauge(name, meaning, namespace="heterps", registry=self.registry).set_function(value)

    def collect(self) -> Iterator[core.Metric]:
        tables, bounds = self._tables, [*map(str, _SECONDS), "+Inf"]
        requests = core.HistogramMetricFamily(
            "heterps_request_seconds", "From a request's headers to its reply", labels=_LABELS
        )
        for labels, (*counts, total) in self._requests.items():
            buckets = list(zip(bounds, itertools.accumulate(counts), strict=True))
            requests.add_metric(list(map(str, labels)), buckets, total)
        yield requests
        for name, meaning in _COUNTERS.items():
            yield core.CounterMetricFamily(f"heterps_{name}", meaning, getattr(self, name))
        yield core.InfoMetricFamily("heterps_served", "What is served", {"version": tables.version})
        yield core.GaugeMetricFamily("heterps_unsaved_writes", "Since the last save", tables.writes)
        yield core.GaugeMetricFamily("heterps_saving", "Whether a save is under way", self.saving)
        rows = core.GaugeMetricFamily("heterps_rows", "On all ranks", labels=["table"])
        for name, count in tables.rows.items():
            rows.add_metric([name], count)
        yield rows
