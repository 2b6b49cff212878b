"""What Prometheus scrapes. docs/serving.md lists it."""

import functools
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from heterps.serving.tables import Tables

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)


class Metrics(Collector):
    def __init__(self, tables: Tables) -> None:
        self._tables, self.registry = tables, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        counter = functools.partial(Counter, namespace="heterps", registry=self.registry)
        seconds = Histogram(
            "heterps_request_seconds",
            "From a request's headers to its reply",
            ("protocol", "operation", "model", "status"),
            registry=self.registry,
            buckets=_SECONDS,
        )
        self.request_seconds = functools.cache(seconds.labels)
        self.batches = counter("batches", "Times that the tables were read, for any lookups")
        self._keys = counter("keys", "Keys whose rows were looked for")
        self._missing = counter("missing_keys", "Of those, the ones with no row")
        self.applied = counter("versions_applied", "Versions taken from the watched folder")
        self.refused = counter("versions_refused", "Checkpoints and deltas that were not")
        self.repeats = counter("repeated_writes", "Retries that were not applied again")
        self.saves = counter("saves", "Saves that were completed")
        self.failed_saves = counter("failed_saves", "Saves that failed")

    def count_keys(self, keys: int, missing: int) -> None:
        self._keys.inc(keys)
        if missing:
            self._missing.inc(missing)

    def show(self, name: str, meaning: str, value: Callable[[], float]) -> None:
        Gauge(name, meaning, namespace="heterps", registry=self.registry).set_function(value)

    def collect(self) -> Iterator[Metric]:
        tables = self._tables
        yield InfoMetricFamily("heterps_served", "What is served", {"version": tables.version})
        yield GaugeMetricFamily("heterps_unsaved_writes", "Since the last save", tables.writes)
        rows = GaugeMetricFamily("heterps_rows", "On all ranks", labels=["table"])
        for name, count in tables.rows.items():
            rows.add_metric([name], count)
        yield rows
