"""Metrics for Prometheus."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping

from prometheus_client import Metric, registry

from ..metrics import KEY_STATES, KeyMetrics
from ..scheduler import Scheduler

_VALUES = {
    "size": ("tasks_waiting", "gauge", "Tasks that wait, delayed or in backoff too."),
    "pending": ("tasks_running", "gauge", "Tasks that run."),
    "scheduled": ("tasks_scheduled", "counter", "Calls that were accepted."),
    "deduped": ("tasks_deduped", "counter", "Calls that joined a task or got a kept result."),
    "retried": ("task_retries", "counter", "Times that a task was set to run again."),
}
_DURATIONS = {
    "queue_time": ("queue_duration_seconds", "Time from an attempt's being due to its start."),
    "run_time": ("run_duration_seconds", "Time that an attempt ran."),
    "total_time": ("task_duration_seconds", "Time from a call to its outcome."),
}
_KEY_STATE_HELP = "1 for the state that a key is in."
_IDLE = KeyMetrics(0, 0, None)


class Collector(registry.Collector):
    """A Prometheus collector that reports the metrics of one or more schedulers.

    Register it with `prometheus_client.REGISTRY.register`.

    Args:
        schedulers: One scheduler, or a mapping from names to schedulers. The name becomes the `scheduler`
            label. A single scheduler is named "default".
        keys: The keys whose state, and whose waiting and running tasks, are also reported separately. Only
            these keys become labels, so the number of time series stays fixed.
    """

    def __init__(
        self, schedulers: Scheduler | Mapping[str, Scheduler], keys: Iterable[Hashable] = ()
    ) -> None:
        self._schedulers = dict(schedulers) if isinstance(schedulers, Mapping) else {"default": schedulers}
        self._keys = [keys] if isinstance(keys, str) else list(dict.fromkeys(keys))

    def collect(self) -> Iterator[Metric]:
        """Read each scheduler's current metrics. The registry calls this on every scrape.

        Yields:
            One metric family for each metric name, with the samples of all the schedulers.
        """
        families: dict[str, Metric] = {}

        def add(name: str, kind: str, help: str, value: float, suffix: str = "", **labels: str) -> None:
            name = f"priosched_{name}"
            sample = name + ("_total" if kind == "counter" else suffix)
            family = families.setdefault(name, Metric(name, help, kind))
            family.add_sample(sample, labels | scheduler_label, value)

        for scheduler, sched in self._schedulers.items():
            m, scheduler_label = sched.metrics(), {"scheduler": scheduler}
            for field, (name, kind, help) in _VALUES.items():
                add(name, kind, help, getattr(m, field))
            for outcome in ("completed", "failed", "cancelled"):
                add("tasks_finished", "counter", "Calls that settled.", getattr(m, outcome), outcome=outcome)
            for field, (name, help) in _DURATIONS.items():
                times = getattr(m, field)
                for quantile, value in (("0.5", times.p50), ("0.95", times.p95), ("0.99", times.p99)):
                    add(name, "summary", help, value if times.count else math.nan, quantile=quantile)
                histogram = name.replace("_seconds", "_histogram_seconds")
                for edge, count in times.buckets.items():
                    add(histogram, "histogram", help, count, "_bucket", le=str(edge).replace("inf", "+Inf"))
                for family, kind in ((name, "summary"), (histogram, "histogram")):
                    add(family, kind, help, times.count, "_count")
                    add(family, kind, help, times.mean * times.count, "_sum")
            for key in self._keys:
                its, label = m.keys.get(key, _IDLE), str(key)
                add("key_tasks_waiting", "gauge", "Tasks of one key that wait.", its.size, key=label)
                add("key_tasks_running", "gauge", "Tasks of one key that run.", its.pending, key=label)
                for state in KEY_STATES:
                    add("key_state", "gauge", _KEY_STATE_HELP, its.state == state, key=label, state=state)
        yield from families.values()
