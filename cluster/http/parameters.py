"""What many routes take: a caller with a role, whose data it may see, and common parameters."""

from typing import Annotated, Any

from fastapi import Depends, Header, Query, Request

from memplane.cluster.http.auth import Caller, Role
from memplane.memory.access import Viewer

SUBJECT_HELP = "The end user whom it concerns. A record that has a subject is found only with it."
Subject = Annotated[str | None, Query(min_length=1, max_length=256, description=SUBJECT_HELP)]
Limit = Annotated[int, Query(ge=1, le=100, description="The most items in a page.")]
After = Annotated[str | None, Query(description="For the next page, the `id` of the last item of this one.")]
IdempotencyKey = Annotated[
    str | None,
    Header(min_length=1, max_length=256, description="Makes a retry safe. The same key with another body gets a 409."),
]


def caller_with(*roles: Role) -> Any:
    async def find(request: Request) -> Caller:
        caller: Caller = request.state.caller
        caller.require(*roles)
        return caller

    return Depends(find)


User = Annotated[Caller, caller_with("use")]


async def _viewer(user: User, subject: Subject = None) -> Viewer:
    return user.viewer(subject)


Viewing = Annotated[Viewer, Depends(_viewer)]
