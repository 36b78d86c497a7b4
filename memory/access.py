"""The one rule for who may see a capsule, a session, a workflow or a request's record."""

from typing import Any, NamedTuple

import sqlalchemy as sql


class Viewer(NamedTuple):
    """It sees what its tenant shares, and what is of the subject that it names."""

    tenant: str
    subject: str | None = None
    oversees: bool = True
    """If it names no subject, it sees every subject's."""

    @property
    def subjects(self) -> set[str] | None:
        """None stands for all, and the empty one for what is shared."""
        return None if self.oversees and self.subject is None else {"", self.subject or ""}

    def may_see(self, subject: str | None) -> bool:
        return self.subjects is None or (subject or "") in self.subjects

    def lists(self, subject: str | None) -> bool:
        """A list that is asked for by subject holds only that subject's."""
        return subject == self.subject if self.subject else self.may_see(subject)

    def listing(self, column: sql.Column[Any]) -> sql.ColumnElement[bool]:
        """`lists`, for a column of subjects."""
        if self.subject:
            return column == self.subject
        return sql.true() if self.subjects is None else sql.func.coalesce(column, "") == ""
