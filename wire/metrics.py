"""A process's Prometheus metrics, in a form that can cross a socket."""

from collections.abc import Mapping
from typing import NamedTuple

from prometheus_client import REGISTRY


class Family(NamedTuple):
    name: str
    documentation: str
    kind: str
    samples: list[tuple[str, dict[str, str], float]]
    """Each is a name, labels and a value."""


def collect(prefix: str, labels: Mapping[str, str]) -> list[Family]:
    """`labels` should name this process, so that Prometheus sees each restart for what it is."""
    families = []
    for metric in REGISTRY.collect():
        if metric.name.startswith(prefix):
            kept = (sample for sample in metric.samples if not sample.name.endswith("_created"))
            samples = [(sample.name, {**sample.labels, **labels}, float(sample.value)) for sample in kept]
            families.append(Family(metric.name, metric.documentation, metric.type, samples))
    return families
