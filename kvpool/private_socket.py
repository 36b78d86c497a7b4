"""Where a pool that runs alone listens. Whoever could put a socket there could read and forge its engines' KV."""

import fcntl
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MAX_PATH_BYTES = 107


class PoolError(Exception):
    """A pool cannot run as it was asked to. The message gives the cause and the fix."""


def default_socket() -> Path:
    return Path(tempfile.gettempdir(), f"memplane-{os.geteuid()}", "pool.sock")


def private_socket(given: Path) -> Path:
    """Its real path, in a folder that only this user can change. That is made if need be. Raises PoolError."""
    try:
        given.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = given.parent.resolve() / given.name
        status = path.parent.stat()
    except OSError as error:
        raise PoolError(f"{given.parent} cannot hold the pool's socket ({error.strerror}). Choose another.") from None
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PoolError(
            f"Another user can write to {path.parent}, and so could pose as the pool. "
            "Run the pool and vLLM as one user, with the socket in a folder that is that user's alone."
        )
    if len(os.fsencode(path)) > MAX_PATH_BYTES:
        raise PoolError(f"{path} is too long for a socket. Give a path of at most {MAX_PATH_BYTES} bytes.")
    return path


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """No other pool listens there during the block, and the socket is removed after it. Raises PoolError."""
    if os.path.lexists(path) and not path.is_socket():
        raise PoolError(f"{path} exists, and is not a socket. Give another path with --socket.")
    try:
        lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise PoolError(f"{path.parent} cannot hold the pool's socket ({error.strerror}). Choose another.") from None
    try:
        _lock(lock, path)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
    finally:
        os.close(lock)


def _lock(lock: int, path: Path) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise PoolError(
            f"Another pool is running at {path}. Use it, stop it, or give this one its own --socket."
        ) from None
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except (FileNotFoundError, ConnectionRefusedError):  # A pool that was killed leaves its socket behind.
            return
        except OSError:
            pass
    raise PoolError(f"Another program is listening at {path}. Give another path with --socket.")
