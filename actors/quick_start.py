"""Keeps Python's garbage collector out of an actor's start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def long_lived_objects() -> Iterator[None]:
    """For imports and set-up. Collections slow them by a fifth, and would later search them while streams wait."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
