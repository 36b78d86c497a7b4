"""The report of `make test-gpu`, which is meant to be shown to strangers."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

import psutil

from memplane.benchmarks.gpu_stages import Outcome, Stage
from memplane.engine import gpus

_PACKAGES = ("memplane", "vllm", "torch", "triton", "flashinfer-python", "ray", "nixl", "transformers")
_GPU_FIELDS = "name,driver_version,compute_cap,memory.total,memory.used,pcie.link.gen.max,pcie.link.width.max"
_ASK_DEADLINE_S = 10
_TAIL_LINES = 80
_PASSED_TAIL_LINES = 8
_ERROR_LINES = 5
_LINE_CHARS = 300

_SECRET_NAME = r"token(?!s|iz)|secret|passw|credential|api[_-]?key|access[_-]?key|authorization"
_SECRETS = re.compile(
    rf"""(?ix)
      (?P<label> (?:{_SECRET_NAME}) [a-z_]* ["']? \s* [=:] \s* ["']? (?:(?:bearer|basic)\s)? | bearer\s ) [^\s"',]{{8,}}
    | (?<=://) [^\s/@]+ (?=@)
    | \b (?:hf_|sk-|ghp_) [a-z0-9-]{{20,}}
    """
)


def describe_machine() -> dict[str, str]:
    """Nothing here touches a GPU from this process, since that could hang."""
    versions = {each.name.replace("_", "-").lower(): each.version for each in metadata.distributions()}
    cpu = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return {
        "Commit": _ask("git", "describe", "--always", "--dirty"),
        "Versions": ", ".join(f"{name} {versions.get(name, 'missing')}" for name in _PACKAGES),
        "Python": f"{platform.python_version()}, with torch for CUDA {gpus.torch_build().cuda}",
        "System": platform.platform(),
        "CPU": f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else platform.machine()}",
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "Free in /dev/shm": f"{shutil.disk_usage('/dev/shm').free / 2**30:.1f} GiB",
        "GPUs and driver": _ask("nvidia-smi", f"--query-gpu={_GPU_FIELDS}", "--format=csv").replace("\n", "; "),
        "Visible GPUs": str(gpus.count_visible()),
    }


def render(title: str, machine: Mapping[str, str], stages: Sequence[Stage], outcomes: Sequence[Outcome]) -> str:
    """`outcomes` are those of the first stages."""
    lines = [f"# {title}", "", *(f"- {name}: {value}" for name, value in machine.items())]
    lines += ["", "| Stage | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {each.stage.name} | {each.findings.result} | {each.duration_s:.0f} |" for each in outcomes]
    lines += [f"| {stage.name} | not run | |" for stage in stages[len(outcomes) :]]
    for stage, findings, _ in outcomes:
        lines += ["", f"## {stage.name}: {findings.result}", ""]
        lines += [f"- {name}: {value:.4g}" for name, value in findings.figures.items()]
        lines += [f"- {note}" for note in findings.notes]
        lines += ["", "````", *_excerpt(stage.log, has_passed=findings.result == "passed"), "````"]
    return redact("\n".join(lines)) + "\n"


def redact(text: str) -> str:
    """Takes out what looks like a secret, the values of variables that are named like one, and the home folder."""
    values = [value for name, value in os.environ.items() if re.search(f"{_SECRET_NAME}|key$", name, re.IGNORECASE)]
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= 8:
            text = text.replace(value, "[removed]")
    text = _SECRETS.sub(lambda match: f"{match['label'] or ''}[removed]", text)
    return text.replace(f"{Path.home()}/", "~/")


def _excerpt(log: Path, *, has_passed: bool) -> list[str]:
    """Its tail, after its first errors: an engine's cause of death lies far above its client's."""
    lines = log.read_text(errors="replace").splitlines()
    first = max(len(lines) - (_PASSED_TAIL_LINES if has_passed else _TAIL_LINES), 0)
    errors = [] if has_passed else [line for line in lines[:first] if "Error: " in line][:_ERROR_LINES]
    shown = "\n".join([*errors, *["..."] * bool(first), *lines[first:]])
    return [line[:_LINE_CHARS] for line in redact(shown).splitlines()]  # A secret that is cut would not be known.


def _ask(*command: str) -> str:
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT, timeout=_ASK_DEADLINE_S).strip()
    except (OSError, subprocess.SubprocessError) as error:
        return f"unknown ({error})"
