"""Fits a recall head to measured gains, and reports what it keeps of them on passages that it has not seen."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from memplane.engine.on_demand.head import RecallHead
from memplane.engine.on_demand.training.gains import Examples
from memplane.engine.on_demand.training.workspace import Workspace

EPOCHS = 4
_STEP_COST = 0.001  # In nats. A score of 0 stands for this gain.
_BATCH = 256
_PASSAGES_AT_ONCE = 32
_NUM_SIDE_TARGETS = 4


class Point(NamedTuple):
    """One threshold, on held-out text."""

    threshold: float
    full_step_share: float
    gain_kept: float


def _targets(examples: Examples) -> Tensor:
    """The score's, and then the side targets, which only shape the head's features.

    The gain at one next token is so noisy that, with little text, a head learns far more from its expectation.
    """
    expected = examples.expected_gains_N
    gains = [(each - _STEP_COST).sign() * (each - _STEP_COST).abs().log1p() for each in (expected, examples.gains_N)]
    logs = [(examples.entropies_N + 0.05).log() / 2, (expected + 0.01).log() / 2 + 1.5]
    return torch.stack([*gains, *logs, expected.sqrt()], 1)


def fit(
    head: RecallHead, embed: torch.nn.Module, work: Workspace, passages: list[int], progress: Callable[[str], None]
) -> None:
    """Each round draws on a seed of its own, so a resumed run ends with the weights of an unbroken one."""
    device = str(head.reduce.weight.device)
    rate = 0.25 / max(head.output.in_features, 128)
    side = torch.nn.Linear(head.output.in_features, _NUM_SIDE_TARGETS, device=device)
    for parameter in (*head.output.parameters(), *side.parameters()):
        torch.nn.init.zeros_(parameter)
    both = torch.nn.ModuleList([head, side])
    optimizer = torch.optim.AdamW(both.parameters(), weight_decay=0.1, fused=True)
    num_done = 0
    if saved := work.load_checkpoint():
        both.load_state_dict(saved["head"])
        optimizer.load_state_dict(saved["optimizer"])
        num_done = saved["rounds"]
    orders = (random.Random(epoch).sample(passages, len(passages)) for epoch in range(EPOCHS))
    per_epoch = math.ceil(len(passages) / _PASSAGES_AT_ONCE)
    rounds = [order[first::per_epoch] for order in orders for first in range(per_epoch)]
    for index in range(num_done, len(rounds)):
        torch.manual_seed(index)
        examples = work.get(rounds[index], device)
        total = torch.zeros((), device=device)
        targets = _targets(examples)
        batches = torch.randperm(len(targets), device=device).split(_BATCH)
        for step, rows in enumerate(batches):
            done = (index + (step + 1) / len(batches)) / len(rounds)
            optimizer.param_groups[0]["lr"] = rate * min(done / 0.03, 1 - done)
            features = head.features(*_inputs(examples, embed, rows))
            loss = huber_loss(torch.cat([head.output(features), side(features)], 1), targets[rows]) * targets.shape[1]
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(both.parameters(), 1.0)
            optimizer.step()
            total += loss.detach()
        work.save_checkpoint({"head": both.state_dict(), "optimizer": optimizer.state_dict(), "rounds": index + 1})
        progress(f"Fitting the head: round {index + 1} of {len(rounds)}, loss {total / len(batches):.4f}")


@torch.no_grad()
def evaluate(
    head: RecallHead, embed: torch.nn.Module, work: Workspace, passages: list[int], shares: list[float]
) -> tuple[list[Point], float]:
    """The thresholds that give those shares, and the mean gain."""
    device = str(head.reduce.weight.device)
    parts = []
    for passage in passages:
        examples = work.get([passage], device)
        parts.append((head(*_inputs(examples, embed, slice(None))), examples.gains_N))
    scores, gains = map(torch.cat, zip(*parts, strict=True))
    ranked = scores.sort(descending=True).values
    points = []
    for share in shares:
        threshold = ranked[min(round(share * len(ranked)), len(ranked) - 1)]
        is_full = scores > threshold
        points.append(Point(float(threshold), float(is_full.float().mean()), float(gains[is_full].sum() / gains.sum())))
    return points, float(gains.mean())


def _inputs(examples: Examples, embed: torch.nn.Module, rows: Tensor | slice) -> tuple[Tensor, Tensor, Tensor]:
    return examples.previous_NE[rows], embed(examples.tokens_N[rows]), examples.matches_NC[rows]
