"""The recall head, which scores how much a decode step would gain from full attention, and its file.

It reads the final hidden state of the step before, this step's token, and a clue. In format 2 the clue is the token's
n-gram matches, so the head decides before the pass.
In format 1 it is the final state of a local pass, which may be wasted.

Shapes: B steps, E the model's hidden size, C the clue's size.

Format 1 is the head of the paper, arXiv:2609.20734, whose local steps recall nothing.
"""

import itertools
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn.functional import silu

from memplane.engine.download import ModelError
from memplane.engine.on_demand.ngram_matches import NUM_MATCH_FEATURES

SINKS = 4
_METADATA_KEY = "memplane.recall_head"


class HeadMetadata(BaseModel, frozen=True, allow_inf_nan=False):
    """What a head belongs to. It is stored as JSON in the file's metadata."""

    version: Literal[1, 2]
    model: str
    weights: list[str]
    """The digests of that model's weight files. These decide, and the name only helps people."""
    window: int = Field(ge=1)
    sinks: int = Field(SINKS, ge=0)
    hidden_size: int = Field(ge=1)
    width: int = Field(ge=1)
    threshold: float = 0.0

    @property
    def decides_late(self) -> bool:
        return self.version == 1


class _SwiGlu(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(silu(gate) * value)


class RecallHead(nn.Module):
    def __init__(self, hidden_size: int, width: int, decides_late: bool = False) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(
            nn.Sequential(nn.RMSNorm(hidden_size), nn.Linear(hidden_size, width), nn.SiLU())
            for _ in range(2 + decides_late)
        )
        if not decides_late:
            self.inputs.append(nn.Sequential(nn.Linear(NUM_MATCH_FEATURES, width), nn.SiLU(), nn.Linear(width, width)))
        self.reduce = nn.Linear(9 * width, width)
        self.combine = nn.Linear(4 * width, width)
        self.blocks = nn.Sequential(_SwiGlu(width), _SwiGlu(width), nn.RMSNorm(width))
        self.output = nn.Linear(width, 1)

    def forward(self, previous_BE: Tensor, embedding_BE: Tensor, clue_BC: Tensor) -> Tensor:
        return self.output(self.features(previous_BE, embedding_BE, clue_BC)).squeeze(-1)

    def features(self, previous_BE: Tensor, embedding_BE: Tensor, clue_BC: Tensor) -> Tensor:
        given = previous_BE, embedding_BE, clue_BC
        three = [layer(each.float()) for layer, each in zip(self.inputs, given, strict=True)]
        pairs = [part for a, b in itertools.combinations(three, 2) for part in (a * b, (a - b).abs())]
        reduced = silu(self.reduce(torch.cat(three + pairs, -1)))
        return self.blocks(self.combine(torch.cat([reduced, *three], -1)))


def head_bytes(head: RecallHead, metadata: HeadMetadata) -> bytes:
    return save(head.state_dict(), {_METADATA_KEY: metadata.model_dump_json()})


def load_head(path: Path | str) -> tuple[RecallHead, HeadMetadata]:
    try:
        with safe_open(path, "pt") as file:
            metadata = HeadMetadata.model_validate_json((file.metadata() or {})[_METADATA_KEY])
            with torch.device("meta"):
                head = RecallHead(metadata.hidden_size, metadata.width, metadata.decides_late)
            head.load_state_dict(file.get_tensors(), assign=True)
    except OSError:
        raise ModelError(f"The recall head {path} cannot be read. Make it with `memplane oda train`.") from None
    except (SafetensorError, KeyError, ValidationError, RuntimeError):
        raise ModelError(
            f"{path} is not a recall head of format 1 or 2, or is damaged. Make one with `memplane oda train`."
        ) from None
    return head.float().eval().requires_grad_(False), metadata
