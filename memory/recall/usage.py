"""How often each capsule has been used lately, and which were used next. Losing it costs only good guesses."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

HALF_LIFE_S = 24 * 3600.0
SUCCESSION_S = 1800.0  # A longer pause begins another visit.
MAX_REMEMBERED = 100_000
MAX_PER_PROMPT = 8
MAX_SUCCESSORS = 16


@dataclass(slots=True)
class _Usage:
    uses: float = 0.0
    used_s: float = 0.0
    num_followed: int = 0
    successors: Counter[str] = field(default_factory=Counter)


class UsageHistory:
    def __init__(self) -> None:
        self._by_capsule: OrderedDict[tuple[str, str], _Usage] = OrderedDict()
        self._last: OrderedDict[tuple[str, str], tuple[float, Sequence[str]]] = OrderedDict()  # By subject.

    def note(self, tenant: str, subject: str, ids: Sequence[str], now_s: float) -> None:
        """`ids` are those of one prompt."""
        then_s, before = self._last.pop((tenant, subject), (0.0, ()))
        self._last[tenant, subject] = now_s, ids[-MAX_PER_PROMPT:]
        new = [each for each in ids[-MAX_PER_PROMPT:] if each not in before]
        for earlier in before if new and now_s - then_s < SUCCESSION_S else ():
            if usage := self._by_capsule.get((tenant, earlier)):
                usage.num_followed += 1
                usage.successors.update(new)
                if len(usage.successors) > 2 * MAX_SUCCESSORS:
                    usage.successors = Counter(dict(usage.successors.most_common(MAX_SUCCESSORS)))
        for capsule_id in ids:
            uses = self.uses(tenant, capsule_id, now_s)
            usage = self._by_capsule.pop((tenant, capsule_id), None) or _Usage()
            usage.uses = uses + 1
            usage.used_s = now_s
            self._by_capsule[tenant, capsule_id] = usage
        for remembered in (self._by_capsule, self._last):
            while len(remembered) > MAX_REMEMBERED:
                remembered.popitem(last=False)

    def uses(self, tenant: str, capsule_id: str, now_s: float) -> float:
        usage = self._by_capsule.get((tenant, capsule_id))
        return usage.uses * 0.5 ** ((now_s - usage.used_s) / HALF_LIFE_S) if usage else 0.0

    def successors(self, tenant: str, capsule_id: str) -> dict[str, float]:
        """The chance that each comes next. A few sightings count for less than their share."""
        usage = self._by_capsule.get((tenant, capsule_id)) or _Usage()
        return {other: count / (usage.num_followed + 2) for other, count in usage.successors.items()}
