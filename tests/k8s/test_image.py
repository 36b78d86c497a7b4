"""The Dockerfile's steps, under an empty folder in place of an image's root. It needs the package index."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from chart import K8S, container, groups, render

pytestmark = pytest.mark.kubernetes
SOURCE = K8S.parent


def test_its_steps_install_all_that_the_chart_runs(tmp_path):
    root, context = tmp_path / "root", tmp_path / "context"
    context.mkdir()
    for name in re.findall(r"^!(.+)", (SOURCE / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (SOURCE / name).is_dir() else shutil.copy)(SOURCE / name, context / name)
    # As --build-arg would: compiling and fetching it all again would take minutes.
    variables = os.environ | {"ROOT": str(root), "UV_COMPILE_BYTECODE": "0", "UV_NO_CACHE": "0"}
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    for verb, rest in re.findall(r"^(RUN|COPY) (.*\$ROOT.*)", (K8S / "Dockerfile").read_text(), re.MULTILINE):
        script = rest if verb == "RUN" else f"mkdir -p {rest.split()[-1]} && cp -r {rest}"
        subprocess.run(["sh", "-ec", script], cwd=context, env=variables, check=True)
    shutil.rmtree(context)
    shutil.rmtree(root / "src")

    def output(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    python, _, module, _ = container(groups(render())[0])["lifecycle"]["preStop"]["exec"]["command"]
    code = f"import {module}, memplane.cluster.console.routes as c; print(c.__file__, c.console_routes().routes)"
    printed = output(f"{root}{python}", "-c", code)
    assert printed.startswith(str(root)) and "/console/app.js" in printed and "/console/views/overview.js" in printed
    assert "doctor" in output(root / "usr/local/bin/memplane", "--help")
    assert (root / "usr/local/bin/ray").exists() and (root / "home/memplane/ray_bootstrap_config.yaml").exists()

    toolkit = root / "usr/local/cuda"
    (tmp_path / "kernel.cu").write_text("#include <cuda_bf16.h>\n__global__ void clear(nv_bfloat16* x) { *x = 0; }")
    output(toolkit / "bin/nvcc", "-arch=sm_90", "-Xcompiler=-fPIC", "-c", "kernel.cu")
    output("c++", "-shared", "kernel.o", f"-L{toolkit}/lib64", "-lcudart", "-o", "kernel.so")  # As FlashInfer links.
    assert "sm_90" in output(toolkit / "bin/cuobjdump", "--dump-sass", "kernel.o")  # As DeepGEMM reads its own.
    ask = "from vllm.utils import flashinfer; print(flashinfer.has_flashinfer())"
    login = ["env", f"PATH={root}/usr/local/bin", f"CUDA_HOME={toolkit}", "CUDA_VISIBLE_DEVICES="]
    assert output(*login, sys.executable, "-c", ask).endswith("True\n")
    shutil.rmtree(root)


@pytest.mark.skipif(not any(Path("/var/lib/apt/lists").glob("*debian*")), reason="needs Debian's package lists")
def test_debian_has_its_packages():
    (packages,) = re.findall(r"apt-get install (.*?) &&", (K8S / "Dockerfile").read_text())
    assert subprocess.run(["apt-get", "install", "--simulate", *packages.split()], capture_output=True).returncode == 0
