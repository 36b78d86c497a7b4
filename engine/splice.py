"""How a spliced prompt is put together from KV that was computed elsewhere. It imports neither vLLM nor torch.

as computed   | system | a long tool result | later turns |            an ordinary chain of chunks
a stash       | cut |                                                  the replacement, from its own first token
spliced       | system | cut | later turns, rotated | new turn |       runs from both, and the rest computed
"""

from collections.abc import Sequence
from typing import NamedTuple

from memplane.kvpool.index.keys import Key


class Source(NamedTuple):
    """A run of tokens in a chain of chunks. A prompt's sources follow one another from its first token."""

    keys: Sequence[Key]
    stored_at: int
    num_tokens: int
    computed_at: int
    """The position that its first token had when its keys were computed."""


class Stash(NamedTuple):
    """Keep the prompt in this range as a chain of its own, with its last chunk padded."""

    keys: Sequence[Key]
    first_token: int
    end_token: int
