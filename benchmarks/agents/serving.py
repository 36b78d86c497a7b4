"""Serves a benchmark's own tools and scripted models on loopback."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn


@contextmanager
def serving(app: Any) -> Iterator[str]:
    """Runs an ASGI application on a thread, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A connection that the server closed while idle would lose a call that was never received.
        settings = uvicorn.Config(app, log_level="critical", timeout_keep_alive=600, timeout_graceful_shutdown=1)
        server = uvicorn.Server(settings)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def mcp_app(server: Any) -> Any:
    return server.streamable_http_app(json_response=True, stateless_http=True)
