"""The package as a user gets it: built into a wheel, and run far from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from live_cluster import ENVIRONMENT

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


@pytest.mark.xdist_group("longest")  # Its cluster takes half of 24 GiB, so no other may run beside it.
def test_the_demo_runs_from_a_wheel(tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    venv.create(home := tmp_path / "venv", symlinks=True)
    # This lends it our dependencies, and not the editable install, whose own .pth file goes unread.
    (next(home.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    uv = [Path(sys.executable).with_name("uv"), "--offline", "--quiet"]
    subprocess.run(
        [*uv, "build", "--wheel", "--no-build-isolation", "--python", sys.executable], cwd=source, check=True
    )
    (wheel,) = (source / "dist").glob("*.whl")
    subprocess.run([*uv, "pip", "install", "--no-deps", "--python", home / "bin/python", wheel], check=True)
    shutil.rmtree(source)

    demo = [home / "bin/memplane", "demo"]
    run = subprocess.run(demo, cwd=tmp_path, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    cold, pooled = re.findall(r"It reused (\d+) of (\d+) prompt tokens(.*)", run.stdout)
    length = cold[1]
    assert cold == ("0", length, ".")
    assert pooled == (str((int(length) - 1) // 32 * 32), length, ", from the pool's memory.")
    before, after = re.findall(r"The model: .*", run.stdout)
    assert "12" in before and "47" in after and "12" not in after
    assert re.findall(r"Done|Refused", run.stdout) == ["Done", "Refused", "Refused"]
    assert "The files afterwards: notes/T-1001.txt, tickets/T-1001.txt, tickets/T-1002.txt\n" in run.stdout
