"""What the ingress and a replica say to each other about one prompt. It imports neither vLLM nor torch."""

from dataclasses import dataclass
from typing import Any

from memplane.engine.reuse import Report


@dataclass
class Generation:
    """The arguments of vLLM's `EngineClient.generate`, with the prompt tokenised and salted."""

    prompt: dict[str, Any]
    sampling_params: Any
    request_id: str
    options: dict[str, Any]
    use_cache: bool = True
    tenant: str = ""


@dataclass
class Accepted:
    """A replica's first message."""

    replica: str
    node: str


@dataclass
class Tokens:
    output: Any
    """A RequestOutput of vLLM's, less the prompt's tokens."""
    report: Report | None
    """Only with the first tokens."""


@dataclass
class Refusal:
    """vLLM's exceptions do not survive pickling, so an error travels as this."""

    status: int
    message: str
    param: str | None = None


Message = Accepted | Tokens | Refusal
