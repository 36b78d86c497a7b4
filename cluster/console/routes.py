"""Serves the console's files. They hold no data: the page calls the API, with the key that its user gives it."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def console_routes() -> APIRouter:
    """Each file is read once, here, so no request names a path on the disk."""
    router = APIRouter(include_in_schema=False)
    for file in _FOLDER.rglob("*"):
        if file.suffix in _MEDIA_TYPES:
            name = file.relative_to(_FOLDER).as_posix().removesuffix("index.html")
            router.get(f"/console/{name}")(_serving(file.read_bytes(), _MEDIA_TYPES[file.suffix]))

    @router.get("/console")
    async def add_slash() -> RedirectResponse:
        return RedirectResponse("console/")  # Relative, so that it holds under a proxy's prefix.

    return router


def _serving(content: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def serve() -> Response:  # On the event loop, so that it never waits for a tenant's threads.
        return Response(content, media_type=media_type, headers=_HEADERS)

    return serve
