import os
import shutil

import pytest


def program(name):
    """Its path. Without it the test is skipped, but not where every program is meant to be installed."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("MEMPLANE_NEEDS_PROGRAMS") else pytest.skip)(f"{name} is not installed")
    return path
