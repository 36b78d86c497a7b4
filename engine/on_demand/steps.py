"""How a request asks for on-demand attention, and how its steps are counted. It imports neither vLLM nor torch."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import BaseModel, computed_field

STEPS_HEADER = "memplane-steps"


class StepCosts(NamedTuple):
    """In seconds, as the worker measured them."""

    token_s: float
    """To attend to one more token, in all layers."""
    head_s: float


class OnDemandParams(NamedTuple):
    threshold: float | None = None
    """None stands for the model's own."""
    costs: StepCosts | None = None
    """With these, the engine runs full attention wherever that is the faster."""
    forced_share: float | None = None
    """For benchmarks: ignore the head's score, and make this share of the steps full, at even intervals."""
    seed: int | None = None
    """With `forced_share`: at random, instead."""
    recalls: bool = True
    """For benchmarks: without it, a local step sees only its sinks and window."""


class Steps(BaseModel, frozen=True):
    """One for each token of a reply but the first, which comes from the prefill."""

    full: int = 0
    local: int = 0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def full_step_share(self) -> float:
        return self.full / (self.full + self.local) if self.local else 1.0

    @staticmethod
    def total(parts: Iterable["Steps"]) -> "Steps":
        full = local = 0
        for part in parts:
            full = full + part.full
            local = local + part.local
        return Steps(full=full, local=local)


def write_header(prompt_id: str, full: int, local: int) -> str:
    return f"{prompt_id} {full} {local}"


class StepCounter:
    """Reads the counts that the scheduler puts on the engine's outputs. A prompt has `n` sequences."""

    def __init__(self) -> None:
        self._open: dict[str, dict[str, Steps]] = {}
        self.ended = Steps()

    def open(self, prompt_id: str) -> None:
        self._open[prompt_id] = {}

    def read(self, outputs: Iterable[Any]) -> None:
        for output in outputs if self._open else ():
            if output.trace_headers and (header := output.trace_headers.get(STEPS_HEADER)):
                prompt_id, full, local = header.split(" ")
                if prompt_id in self._open:
                    self._open[prompt_id][output.request_id] = Steps(full=int(full), local=int(local))

    def of(self, prompt_id: str) -> Steps | None:
        return Steps.total(self._open[prompt_id].values()) if prompt_id in self._open else None

    def close(self, prompt_id: str) -> None:
        if prompt_id in self._open:
            self.ended = Steps.total([self.ended, *self._open.pop(prompt_id).values()])
