"""A process's Prometheus metrics, in a form that can cross a socket; and a quick way to count."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import NamedTuple

from prometheus_client import REGISTRY, Histogram


class MetricFamily(NamedTuple):
    name: str
    documentation: str
    kind: str
    samples: list[tuple[str, dict[str, str], float]]
    """Each is a name, labels and a value."""


def observe(histogram: Histogram, value: float, count: int = 1) -> None:
    """As that many calls of `histogram.observe`, in less than the time of one."""
    histogram._sum.inc(value * count)
    histogram._buckets[bisect_left(histogram._upper_bounds, value)].inc(count)


def collect(prefix: str, labels: Mapping[str, str]) -> list[MetricFamily]:
    """`labels` should name this process, so that Prometheus sees each restart for what it is."""
    families = []
    for metric in REGISTRY.collect():
        if metric.name.startswith(prefix):
            kept = (sample for sample in metric.samples if not sample.name.endswith("_created"))
            samples = [(sample.name, {**sample.labels, **labels}, float(sample.value)) for sample in kept]
            families.append(MetricFamily(metric.name, metric.documentation, metric.type, samples))
    return families
