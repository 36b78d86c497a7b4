"""What a benchmark found, as JSON and as a plot."""

import json
import os
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path

import psutil


def describe_hardware() -> str:
    import torch

    name = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    cpu = f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else platform.machine()}"
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{cpu}, {psutil.virtual_memory().total / 2**30:.0f} GiB, {gpu}"


@dataclass
class Result:
    name: str
    method: str
    figures: dict[str, float]
    samples_s: dict[str, list[float]]
    """The times behind the figures, by what was timed."""
    hardware: str = field(default_factory=describe_hardware)

    def to_json(self) -> str:
        return json.dumps({key: getattr(self, key) for key in ("name", "hardware", "method", "figures")}, indent=2)

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 1.2 + 0.5 * len(self.samples_s)), layout="constrained")
        axes = figure.subplots()
        for label, samples in self.samples_s.items():
            axes.plot(samples, [label] * len(samples), "o", alpha=0.6)
        axes.set(xscale="log", xlabel="seconds; a dot for each prompt", title=f"{self.name}: {self.hardware}")
        axes.invert_yaxis()
        axes.margins(y=0.2)
        axes.grid(axis="x", which="both", alpha=0.3)
        figure.savefig(path, dpi=120)
