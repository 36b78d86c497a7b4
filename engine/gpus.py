"""This machine's GPUs, and what would keep an engine from using them. It imports neither vLLM nor torch."""

import importlib
import os
import runpy
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

PCI_DEVICES = Path("/sys/bus/pci/devices")
GKE_LIBRARIES = Path("/usr/local/nvidia/lib64")
# A vendor, and the start of a class. AMD's display adapters are left out, since most are part of a laptop's processor.
_NVIDIA = "0x10de", "0x03"
_AMD = "0x1002", "0x12"
_OLDEST_DRIVER = {12: 525, 13: 580}  # By CUDA's major version.
_OLDEST_CAPABILITY = (7, 5)
_OR_USE_CPU = "To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing."


class TorchBuild(NamedTuple):
    cuda: str | None
    hip: str | None


def torch_build() -> TorchBuild:
    spec: Any = find_spec("torch")
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return TorchBuild(version["cuda"], version["hip"])


def count_visible() -> int:
    count = _count_amd() if torch_build().hip else _count_nvidia()
    listed = _count_listed()
    return count if listed is None else min(count, listed)


def hide() -> None:
    """From this process and its children. Call before vLLM is imported."""
    if torch_build().cuda:  # The build for ROCm has no CPU platform to turn to.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def why_unseen() -> str | None:
    """Why an engine would run on the CPU, although the machine has a GPU and nobody has hidden it."""
    build = torch_build()
    if _count_listed() == 0 or count_visible():
        return None
    if _has_device(*_AMD):
        fix = "Install amdsmi, and give access to /dev/kfd." if build.hip else "Install vLLM's build for ROCm."
        return f"This machine has an AMD GPU, which vLLM cannot see. {fix} {_OR_USE_CPU}"
    if not _has_device(*_NVIDIA):
        return None
    try:
        with _nvml():
            cause = "its driver lists none"
    except pynvml.NVMLError as error:
        cause = f"its driver does not answer ({error})"
    fix = "Install the driver so that `nvidia-smi` works here; a container needs `--gpus all`."
    if (GKE_LIBRARIES / "libnvidia-ml.so.1").exists():
        fix = f"Add {GKE_LIBRARIES} to LD_LIBRARY_PATH."
    return f"This machine has an NVIDIA GPU, but {cause}. {fix} {_OR_USE_CPU}"


def why_unusable() -> str | None:
    """With the fix. None if engines can run on the GPUs, or if they are meant to run on the CPU."""
    if not count_visible():
        return why_unseen()
    return (None if torch_build().hip else _why_cuda_fails()) or _why_triton_fails()


def _why_cuda_fails() -> str | None:
    if not (cuda := torch_build().cuda):
        return f"This machine has an NVIDIA GPU, but torch is not built for CUDA. Install one that is. {_OR_USE_CPU}"
    major = int(cuda.partition(".")[0])
    try:
        with _nvml():
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            capability = max(map(pynvml.nvmlDeviceGetCudaComputeCapability, handles))
            driver = pynvml.nvmlSystemGetDriverVersion()
            supported = pynvml.nvmlSystemGetCudaDriverVersion_v2() // 1000  # Of the libcuda that this process loads.
    except pynvml.NVMLError as error:
        fix = "Install all of it; a container needs `compute` in NVIDIA_DRIVER_CAPABILITIES."
        return f"NVIDIA's driver lists a GPU, but does not offer CUDA ({error}). {fix}"
    if capability < _OLDEST_CAPABILITY:
        found, wanted = (".".join(map(str, each)) for each in (capability, _OLDEST_CAPABILITY))
        return f"The GPU has compute capability {found}, and vLLM needs {wanted}. Use a newer one. {_OR_USE_CPU}"
    will_be_replaced = os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").lower() in ("1", "true")
    if supported < major and not will_be_replaced:
        return (
            f"NVIDIA's driver is {driver}, and torch's CUDA {major} needs {_OLDEST_DRIVER[major]} or newer. "
            f"Upgrade it, or put NVIDIA's cuda-compat libraries on LD_LIBRARY_PATH. {_OR_USE_CPU}"
        )
    return None


def _why_triton_fails() -> str | None:
    """It builds a Python extension before its first kernel."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and there is no {' or '.join(compilers)}. Install gcc, or name one in CC."
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
        return f"Triton needs {header}. Install Python's headers, such as python{sysconfig.get_python_version()}-dev."
    return None


def _count_listed() -> int | None:
    """Neither vendor's library for listing devices reads these variables."""
    names = ["HIP_VISIBLE_DEVICES"] if torch_build().hip else []
    for name in (*names, "CUDA_VISIBLE_DEVICES"):
        if name in os.environ:
            devices = [device.strip() for device in os.environ[name].split(",")]
            # CUDA stops reading at the first negative index.
            return next((index for index, each in enumerate(devices) if each[:1] in ("", "-")), len(devices))
    return None


def _count_nvidia() -> int:
    with suppress(pynvml.NVMLError), _nvml():
        return pynvml.nvmlDeviceGetCount()
    return 0


def _count_amd() -> int:
    try:
        amdsmi = importlib.import_module("amdsmi")  # It comes with vLLM's build for ROCm.
    except ImportError:
        return 0
    with suppress(amdsmi.AmdSmiException):
        amdsmi.amdsmi_init()
        count = len(amdsmi.amdsmi_get_processor_handles())
        amdsmi.amdsmi_shut_down()
        return count
    return 0


def _has_device(vendor: str, kind: str) -> bool:
    return any(
        (device / "vendor").read_text().startswith(vendor) and (device / "class").read_text().startswith(kind)
        for device in PCI_DEVICES.glob("*")
    )


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()
