"""The console's three files. They hold no data: the page calls the API, with the key that its user gives it."""

from collections.abc import Callable
from pathlib import Path

from fastapi import APIRouter, Response

_FILES = {"/console": ("index.html", "text/html"), "/console.js": ("console.js", "text/javascript")}
_FILES["/console.css"] = "console.css", "text/css"
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def console_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for path, (name, kind) in _FILES.items():
        router.get(path)(_serving(Path(__file__).with_name(name).read_bytes(), kind))
    return router


def _serving(content: bytes, kind: str) -> Callable[[], Response]:
    return lambda: Response(content, media_type=kind, headers=_HEADERS)
