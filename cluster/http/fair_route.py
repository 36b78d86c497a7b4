"""Runs a route that blocks on its tenant's own threads. FastAPI would give all tenants one queue."""

import asyncio
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from fastapi.routing import APIRoute


class FairRoute(APIRoute):
    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        @wraps(endpoint)
        async def on_thread(**arguments: Any) -> Any:
            return await asyncio.to_thread(endpoint, **arguments)

        super().__init__(path, endpoint if inspect.iscoroutinefunction(endpoint) else on_thread, **options)
