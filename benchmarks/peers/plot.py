"""The plot of `bench peers`, which the README shows: each set-up's throughput and its waits, side by side."""

from collections.abc import Mapping
from typing import Any

from memplane.benchmarks.replay.figures import Figures
from memplane.benchmarks.result import Draw

_PANELS = {
    "requests_per_s": "Requests a second\n(more is better)",
    "ttft_mean_s": "First token, mean\n(seconds)",
    "ttft_p99_s": "First token, p99\n(seconds)",
}
_LABELS = {
    "two_nodes": "memplane, two nodes",
    "offloading": "vLLM's offloading",
    "lmcache": "LMCache",
    "all_memory": "vLLM, all KV in its cache",
    "round_robin": "vLLM, round robin",
    "affinity": "vLLM, sticky sessions",
}
_OURS = ("memplane", "two_nodes")


def comparison(summaries: Mapping[str, Figures]) -> Draw:
    """Set-ups that timed only hits are left out."""
    names = [name for name, summary in summaries.items() if _PANELS.keys() <= summary.keys()]
    labels = [_LABELS.get(name, name) for name in names]
    colours = ["#2563c9" if name in _OURS else "#9aa5b4" for name in names]

    def draw(axes: Any) -> None:
        axes.set_axis_off()
        for index, (key, title) in enumerate(_PANELS.items()):
            panel = axes.inset_axes([index / len(_PANELS), 0, 0.95 / len(_PANELS), 1])
            drawn = panel.barh(range(len(names)), [summaries[name][key] for name in names], color=colours)
            panel.bar_label(drawn, fmt="%.3g", padding=3, fontsize="large")
            panel.set_xlabel(title, fontsize="large")
            panel.set_xticks([])
            panel.set_yticks(range(len(names)), labels)
            panel.margins(x=0.3)
            panel.tick_params(left=False, labelleft=index == 0, labelsize="large")
            panel.spines[["top", "right", "bottom"]].set_visible(False)
            panel.invert_yaxis()

    return draw
