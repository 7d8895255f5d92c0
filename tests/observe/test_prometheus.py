import math
import time

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from priosched.observe import Collector

from ..support import Child


def test_the_output_parses_and_has_only_the_listed_keys(make, blocked):
    busy, done, registry = blocked(), make(1), CollectorRegistry(auto_describe=True)
    for n in range(100):
        busy.schedule(int, key='a"\n' if n < 3 else n)
    done.submit(divmod, 1, 0).exception()
    registry.register(Collector({"busy": busy, "done": done}, keys=['a"\n']))
    families = list(text_string_to_metric_families(generate_latest(registry).decode()))
    values = {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}
    assert values["priosched_tasks_waiting", "busy"] == 100 and values["priosched_tasks_running", "busy"] == 1
    assert values["priosched_key_tasks_waiting", 'a"\n', "busy"] == 3
    assert values["priosched_tasks_finished_total", "done", "failed"] == 1
    assert values["priosched_run_duration_seconds_sum", "done"] == pytest.approx(done.metrics().run_time.max)
    assert values["priosched_key_state", 'a"\n', "busy", "ready"] == 1
    assert len(values) == 2 * 86


def test_durations_are_histograms_too_and_no_data_gives_no_quantile(make):
    sched, registry = make(1), CollectorRegistry()
    registry.register(Collector(sched))

    def value(name, **labels):
        return registry.get_sample_value(f"priosched_run_duration_{name}", {"scheduler": "default", **labels})

    assert math.isnan(value("seconds", quantile="0.5"))
    sched.submit(time.sleep, 0.011).result()
    sched.join()
    assert [value("histogram_seconds_bucket", le=le) for le in ("0.01", "300.0", "+Inf")] == [0, 1, 1]
    assert value("histogram_seconds_sum") == value("seconds_sum") > 0.01


def test_without_the_extra_the_error_says_what_to_install():
    child = Child("sys.modules['prometheus_client'] = None; from priosched.observe import trace, Collector")
    child.finish()
    assert '".[prometheus]"' in child.errors
