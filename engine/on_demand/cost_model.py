"""Whether on-demand attention would be faster than full attention, for the batch at hand.

A decode step takes a base time, plus `token_s` for each token attended to, plus `head_s` if the head runs. A share p
of a request's tokens attend in full. Under a head that decides late, each of those has taken a local step first.
"""

from collections.abc import Sequence

from memplane.engine.on_demand.steps import StepCosts

_FIRST_SHARE = 0.5
_FIRST_VERDICTS = 8  # What that guess is worth.
_MOST_OF_FULL = 0.97  # A smaller gain is within the error of these costs, and not worth an inexact reply.
_STEP_WEIGHT = 0.2
_VERDICT_WEIGHT = 0.002
_FORGETTING = 0.0005  # A share that is too high to win would otherwise never be measured again.


class CostModel:
    def __init__(self, local_tokens: int, decides_late: bool) -> None:
        self._local_tokens = local_tokens
        self._decides_late = decides_late
        self._num_verdicts = _FIRST_VERDICTS
        self._base_s: dict[int, float] = {}  # By the bit length of the batch's size.
        self._share = _FIRST_SHARE

    def wins(self, costs: StepCosts, lengths: Sequence[int], others_length: int, batch_size: int) -> bool:
        """`lengths` are those of the requests that may go local. A size that was never timed runs in full."""
        if (base_s := self._base_s.get(batch_size.bit_length())) is None:
            return False
        shared_s = base_s + costs.token_s * others_length
        own_s = costs.token_s * sum(lengths)
        local_s = costs.token_s * self._local_tokens * len(lengths)
        repeated = self._share * self._decides_late
        token_s = (
            (1 + repeated) * (shared_s + costs.head_s) + (1 + repeated - self._share) * local_s + self._share * own_s
        )
        return token_s < _MOST_OF_FULL * (shared_s + own_s)

    def note_step(self, costs: StepCosts, batch_size: int, num_attended: int, ran_head: bool, took_s: float) -> None:
        base_s = max(took_s - costs.token_s * num_attended - costs.head_s * ran_head, 0.0)
        known_s = self._base_s.get(batch_size.bit_length(), base_s)
        self._base_s[batch_size.bit_length()] = known_s + _STEP_WEIGHT * (base_s - known_s)
        if not ran_head:
            self._share += _FORGETTING * (min(_FIRST_SHARE, self._share) - self._share)

    def note_verdict(self, was_full: bool) -> None:
        self._num_verdicts += 1
        self._share += max(1 / self._num_verdicts, _VERDICT_WEIGHT) * (was_full - self._share)
