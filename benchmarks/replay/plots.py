"""A replay's plots. Each function returns one that draws on a Matplotlib Axes."""

from collections.abc import Mapping, Sequence
from typing import Any

from memplane.benchmarks.replay.figures import by_session
from memplane.benchmarks.replay.sender import Outcome
from memplane.benchmarks.result import Draw

MAX_LINES = 100


def distributions(times_s: Mapping[str, Sequence[float]], label: str) -> Draw:
    def draw(axes: Any) -> None:
        for name, each in times_s.items():
            if each:
                axes.ecdf(each, label=name)
        axes.set(xscale="log", xlabel=label, ylabel="share at or under")
        axes.legend()

    return draw


def timeline(outcomes: Sequence[Outcome]) -> Draw:
    def draw(axes: Any) -> None:
        shares = [(each.cached_tokens or 0) / max(each.prompt_tokens, 1) for each in outcomes]
        places = [each.sent_s for each in outcomes], [each.first_token_s for each in outcomes]
        axes.figure.colorbar(axes.scatter(*places, c=shares, vmin=0, vmax=1, s=14), label="share of the prompt reused")
        axes.set(xlabel="seconds into the replay", ylabel="seconds to the first token", ylim=(0, None))

    return draw


def growth(outcomes: Sequence[Outcome]) -> Draw:
    def draw(axes: Any) -> None:
        for turns in list(by_session(outcomes).values())[:MAX_LINES]:
            axes.plot([each.turn for each in turns], [each.prompt_tokens for each in turns], ".-", alpha=0.6)
        axes.set(xlabel="turn; a line for each session", ylabel="prompt tokens", ylim=(0, None))

    return draw
