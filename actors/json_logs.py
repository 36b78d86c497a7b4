"""A Serve replica's own log lines."""

import json
import logging
import sys
from contextvars import ContextVar
from logging.handlers import MemoryHandler

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)


class _JsonLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": round(record.created, 3), "level": record.levelname, "message": record.getMessage()}
        line["request_id"] = REQUEST_ID.get()
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def log_as_json() -> None:
    """To the real standard error, which Ray keeps. Serve's stand-in for it holds back a thousand lines."""
    logger = logging.getLogger("memplane")
    handler = logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(_JsonLine())
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)


def keep_serves_log_open() -> None:
    """Call before vLLM configures logging, which closes every handler.

    A controller that has restarted asks each replica for its log's file, and replaces one whose handler is closed.
    """
    for handler in logging.getLogger("ray.serve").handlers:
        if isinstance(handler, MemoryHandler):
            handler.close = handler.flush  # type: ignore[method-assign]
