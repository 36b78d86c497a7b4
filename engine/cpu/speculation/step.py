"""What a step did for one request, once its drafts are checked."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Advance:
    row: int  # In the runner's per-request tables.
    offset: int  # Of its first token, within the batch.
    start: int  # The position of that token.
    end: int  # The step's tokens before this position are kept, and the rest were rejected drafts.
    scheduled_end: int  # The length that the model saw, with every draft.
    sampled: list[int]  # The accepted drafts and one token more. Empty in the middle of a prompt.
    num_drafts_wanted: int
