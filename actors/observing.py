"""A Serve replica's own log lines and counts."""

import json
import logging
import sys

from prometheus_client import REGISTRY
from prometheus_client.core import Metric
from ray import serve
from ray.serve.context import _get_serve_request_context


class _JsonLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": round(record.created, 3), "level": record.levelname, "message": record.getMessage()}
        line["request_id"] = _get_serve_request_context().request_id or None
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def log_as_json() -> None:
    """To the real standard error, which Ray keeps. Serve's stand-in for it holds back a thousand lines."""
    logger, handler = logging.getLogger("memplane"), logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(_JsonLine())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def own_metrics() -> list[Metric]:
    """Labelled with this process, so that Prometheus sees each restart for what it is."""
    label = {"process": serve.get_replica_context().replica_id.unique_id}
    metrics = [metric for metric in REGISTRY.collect() if metric.name.startswith("memplane_")]
    for metric in metrics:
        kept = (sample for sample in metric.samples if not sample.name.endswith("_created"))
        metric.samples = [sample._replace(labels=sample.labels | label) for sample in kept]
    return metrics
