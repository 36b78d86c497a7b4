"""What a benchmark found, as JSON and as a plot."""

import json
import os
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from memplane.engine.config import count_gpus


def describe_hardware() -> str:
    name = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    cpu = f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else platform.machine()}"
    gpu = "no GPU"
    if count_gpus():
        import torch

        gpu = torch.cuda.get_device_name()
    return f"{cpu}, {psutil.virtual_memory().total / 2**30:.0f} GiB, {gpu}"


@dataclass
class Result:
    name: str
    method: str
    figures: dict[str, float]
    draw: Callable[[Any], None]
    """Draws on a Matplotlib Axes."""
    hardware: str = field(default_factory=describe_hardware)

    def to_json(self) -> str:
        return json.dumps({key: getattr(self, key) for key in ("name", "hardware", "method", "figures")}, indent=2)

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        axes.set_title(f"{self.name}: {self.hardware}")
        axes.grid(which="both", alpha=0.3)
        self.draw(axes)
        figure.savefig(path, dpi=120)


def dots(samples: dict[str, list[float]], label: str, scale: str = "log") -> Callable[[Any], None]:
    """A row of dots for each thing measured."""

    def draw(axes: Any) -> None:
        for name, values in samples.items():
            axes.plot(values, [name] * len(values), "o", alpha=0.6)
        axes.set(xscale=scale, xlabel=label)
        axes.invert_yaxis()
        axes.margins(y=0.2)

    return draw


def bars(shares: dict[str, float], label: str) -> Callable[[Any], None]:
    def draw(axes: Any) -> None:
        axes.bar_label(axes.barh(list(shares), list(shares.values())), fmt="%.2f", padding=3, fontsize="small")
        axes.set(xlim=(0, 1.1 * max([1, *shares.values()])), xlabel=label)
        axes.tick_params(axis="y", labelsize="small")
        axes.invert_yaxis()

    return draw
