"""What a benchmark found, as JSON and as a plot."""

import json
import os
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from memplane.engine.config import count_gpus

Draw = Callable[[Any], None]
"""Draws on a Matplotlib Axes."""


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
    draw: Draw
    hardware: str = field(default_factory=describe_hardware)
    details: list[Draw] = field(default_factory=list)
    """More plots, for the HTML page."""
    requests: list[dict[str, Any]] = field(default_factory=list)

    def table(self) -> list[tuple[str, str]]:
        return [
            (name, str(value) if isinstance(value, int) else f"{value:.4g}") for name, value in self.figures.items()
        ]

    def to_json(self) -> str:
        return json.dumps({key: getattr(self, key) for key in ("name", "hardware", "method", "figures")}, indent=2)

    def plot(self, file: Path | BinaryIO, draw: Draw | None = None) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        axes.set_title(f"{self.name}: {self.hardware}")
        axes.grid(which="both", alpha=0.3)
        (draw or self.draw)(axes)
        figure.savefig(file, dpi=120)


def dots(samples: dict[str, list[float]], label: str, scale: str = "log") -> Draw:
    """A row of dots for each thing measured."""

    def draw(axes: Any) -> None:
        for name, values in samples.items():
            axes.plot(values, [name] * len(values), "o", alpha=0.6)
        axes.set(xscale=scale, xlabel=label)
        axes.invert_yaxis()
        axes.margins(y=0.2)

    return draw


def bars(shares: dict[str, float], label: str) -> Draw:
    def draw(axes: Any) -> None:
        axes.bar_label(axes.barh(list(shares), list(shares.values())), fmt="%.2f", padding=3, fontsize="small")
        axes.set(xlim=(0, 1.1 * max([1, *shares.values()])), xlabel=label)
        axes.tick_params(axis="y", labelsize="small")
        axes.invert_yaxis()

    return draw
