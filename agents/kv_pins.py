"""Keeps a workflow's KV in the pool while it waits, for about as long as such waits have taken."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

Keep = Callable[[str, Mapping[str, Any], float], None]
"""Brings a prompt's KV into DRAM, and holds it there under a name for this many seconds. 0 lets go. Never blocks."""

PEOPLE = "people"
"""What a workflow waits on, where it is not a tool."""
FIRST_GUESS_S = {PEOPLE: 120.0}
FIRST_GUESS_FOR_TOOLS_S = 5.0
NEXT_STEP_S = 30.0  # Time for the next prompt to reach its replica.
MAX_KEEP_S = 600.0  # Past this, a read from disk is cheaper than the room.
REMEMBERED_WAITS = 32


class KvPins:
    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self._waits_s: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=REMEMBERED_WAITS))

    def note_wait(self, cause: str, duration_s: float) -> None:
        self._waits_s[cause].append(duration_s)

    def expected_s(self, cause: str) -> float:
        """Half as much again as nine in ten of the recent waits took."""
        if not (waits_s := sorted(self._waits_s.get(cause, ()))):
            return FIRST_GUESS_S.get(cause, FIRST_GUESS_FOR_TOOLS_S)
        return 1.5 * waits_s[len(waits_s) * 9 // 10]

    def hold(self, workflow_id: str, kv: Mapping[str, Any] | None, cause: str | None = None) -> None:
        """Through the expected wait on `cause`, if there is one, and until the next step."""
        self._set(workflow_id, kv, min((self.expected_s(cause) if cause else 0) + NEXT_STEP_S, MAX_KEEP_S))

    def release(self, workflow_id: str, kv: Mapping[str, Any] | None) -> None:
        self._set(workflow_id, kv, 0)

    def _set(self, workflow_id: str, kv: Mapping[str, Any] | None, ttl_s: float) -> None:
        for model, prompt in (kv or {}).items():
            self._keep(f"{workflow_id}/{model}", prompt, ttl_s)
