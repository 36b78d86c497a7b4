"""docs/reference/metrics.md, from the objects that the server counts with."""

from collections.abc import Iterable, Iterator
from types import ModuleType

from prometheus_client.metrics import MetricWrapperBase

from memplane.agents.ledger import change
from memplane.cli.reference.markdown import code, described, table
from memplane.cluster.http import state_metrics
from memplane.cluster.routing import admission
from memplane.cluster.serving import metrics, token_rates
from memplane.memory import rows

Row = list[str]


def blocks() -> Iterator[str]:
    groups = {
        "Model requests": _counted(metrics, admission, token_rates),
        "Replicas": _scraped(state_metrics.REPLICA_METRICS),
        "The KV pool": _scraped(state_metrics.POOL_METRICS),
        "The shared tier": _scraped(state_metrics.SHARED_TIER_METRICS),
        "Workflows and memory": _scraped(state_metrics.DATABASE_METRICS) + _counted(change, rows),
    }
    for heading, group in groups.items():
        yield f"## {heading}"
        yield table(["Metric", "Type", "Labels", "Meaning"], group)


def _counted(*modules: ModuleType) -> list[Row]:
    """What each process counts for itself. It adds its name as a label when it is scraped."""
    found = []
    for module in modules:
        for metric in vars(module).values():
            if isinstance(metric, MetricWrapperBase):
                (family,) = metric.describe()
                name = f"{family.name}_total" if family.type == "counter" else family.name
                found.append(_row(name, family.type, [*metric._labelnames, "process"], family.documentation))
    return found


def _scraped(declared: Iterable[state_metrics.StateMetric]) -> list[Row]:
    return [
        _row(each.name, "counter" if each.is_counter else "gauge", each.labels, each.description) for each in declared
    ]


def _row(name: str, kind: str, labels: Iterable[str], description: str) -> Row:
    return [f"`{name}`", kind, code(labels), described(description, f"The metric {name}")]
