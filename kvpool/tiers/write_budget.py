"""The bytes written to a disk today, by UTC. They are saved, so that restarts do not renew the budget."""

import json
from contextlib import suppress
from pathlib import Path

DAY_S = 24 * 3600


class WriteBudget:
    def __init__(self, folder: Path, daily_bytes: int) -> None:
        self._path = folder / "written.json"
        self._daily_bytes = daily_bytes
        self._day = self._spent_bytes = 0
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(self._path.read_bytes())
            self._day = int(saved["day"])
            self._spent_bytes = int(saved["bytes"])

    def allows(self, num_bytes: int, now_s: float) -> bool:
        if (day := int(now_s // DAY_S)) != self._day:
            self._day = day
            self._spent_bytes = 0
        return self._spent_bytes + num_bytes <= self._daily_bytes

    def spend(self, num_bytes: int) -> None:
        self._spent_bytes += num_bytes

    def save(self) -> None:
        draft = self._path.with_suffix(".draft")
        draft.touch(mode=0o600)
        draft.write_text(json.dumps({"version": 1, "day": self._day, "bytes": self._spent_bytes}))
        draft.replace(self._path)
