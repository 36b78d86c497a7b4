import logging
from logging.handlers import MemoryHandler

from ray.serve._private.logging_utils import SERVE_LOGGER_NAME

from memplane.actors.json_logs import keep_serves_log_open


def test_a_replica_still_knows_its_logs_file_after_logging_is_configured_anew(tmp_path, monkeypatch):
    file = logging.FileHandler(tmp_path / "replica.log", delay=True)
    handler = MemoryHandler(10, target=file)
    monkeypatch.setattr(logging.getLogger(SERVE_LOGGER_NAME), "handlers", [handler])
    keep_serves_log_open()
    logging.shutdown([lambda: handler])  # As dictConfig does to every handler.
    assert handler.target is file
