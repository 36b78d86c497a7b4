"""Chooses where a request's windows and recurrent states are kept, and holds their blocks until they are stored.

They are too large to keep everywhere. A later prompt can resume only at one, so they lie where prompts part ways:
at the end of the prompt and of the reply, where this prompt left an earlier one, and at a coarse stride between.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from memplane.engine.connector.groups import EMPTY, GroupKind, Tables
from memplane.engine.connector.identity import ChunkFormat
from memplane.engine.connector.jobs import StateSnapshot
from memplane.kvpool.policy.base import FinishedRequest

STRIDE_TOKENS = 4096
OPENING_TOKENS = 8  # A chat template opens the reply with up to so many, and may write them otherwise next turn.
SPARE_STATES = 3  # With room for fewer, a reply's states are not copied. The room is left to prompts'.
LEAST_FORK_TOKENS = 128  # A fork that is nearer than this to the checkpoint before it gets none of its own.


class Checkpoint(NamedTuple):
    end: int
    """In chunks of the prompt."""
    slices: list[int]
    blocks: list[KVCacheBlock]
    """Held, so that they stay as they are."""


@dataclass
class _RequestCheckpoints:
    fork: int = 0
    passed: set[int] = field(default_factory=set)
    in_prompt: list[Checkpoint] = field(default_factory=list)
    in_reply: list[Checkpoint] = field(default_factory=list)
    """Any chunk may turn out to be the reply's last. So the latest is held until one more is certain."""


class Checkpoints:
    """Positions are in chunks, unless their names say otherwise. `limit` is the last at which KV may be pooled."""

    def __init__(self, chunks: ChunkFormat, cache: KVCacheManager, *, is_speculating: bool) -> None:
        self._format = chunks
        self._geometry = chunks.geometry
        self._size = chunks.chunk_tokens
        self._managers = cache.coordinator.single_type_managers
        self._blocks = cache.block_pool
        groups = self._geometry.groups
        self._windows = [index for index, group in enumerate(groups) if group.kind == GroupKind.WINDOW]
        self._states = [index for index, group in enumerate(groups) if group.kind == GroupKind.STATE]
        # A step that verifies drafts leaves no state at a token of our choosing.
        self._follows_replies = not (self._states and is_speculating)
        self._stride = -(-STRIDE_TOKENS // self._size)
        self._accounts: dict[str, _RequestCheckpoints] = {}

    def count_chunks(self, end: int) -> int:
        groups = self._geometry.groups
        num_slices = sum(len(self._window(index, end)) // groups[index].slice_tokens for index in self._windows)
        num_slices += sum(groups[index].num_slices for index in self._states)
        return max(-(-num_slices // self._geometry.slices_per_chunk), 1)

    def slices(
        self, tables: Tables, end: int, first_wanted: int = 0, spares: dict[int, int] | None = None
    ) -> list[int]:
        """Of the checkpoint's chunks. `spares` are blocks, by group, that stand in for the request's states."""
        geometry = self._geometry
        found = []
        for index in self._windows:
            found += geometry.slices(index, tables[index], self._window(index, end), first_wanted)
        for index in self._states:
            block_id = spares[index] if spares else self._state_block(tables, index, end)
            found += [geometry.number(index, block_id, place) for place in range(geometry.groups[index].num_slices)]
        return found + [EMPTY] * (self.count_chunks(end) * geometry.slices_per_chunk - len(found))

    def insist_on_last(self, request: Request) -> None:
        """End the engine's own hit before the prompt's last checkpoint, so that this is either loaded or computed."""
        most = max(self._format.count_chunks(request.num_prompt_tokens) * self._size - 1, 0)
        # vLLM's own field for such a limit would turn off the pool's hit too.
        request.get_max_cache_hit_length = lambda bound=None: most if bound is None else min(bound, most)

    def note_lookup(self, request: Request, fork: int, num_reused_tokens: int) -> None:
        is_far = fork * self._size - num_reused_tokens >= LEAST_FORK_TOKENS
        self._account(request).fork = fork if is_far else 0

    def note_load(self, request: Request, end: int) -> None:
        self._account(request).passed.add(end)

    def tokens_to_next(self, request: Request, num_computed_tokens: int, limit: int) -> int | None:
        """Before the prompt's end, where a step ends anyway."""
        stops = (end * self._size for end in self._planned(request, limit))
        inside = (stop for stop in stops if num_computed_tokens < stop < request.num_prompt_tokens)
        return min((stop - num_computed_tokens for stop in inside), default=None)

    def take(self, request: Request, tables: Tables, tokens: range, limit: int, snapshots: list[StateSnapshot]) -> None:
        """For a step that computes these tokens. What it must copy afterwards is added to `snapshots`."""
        account = self._account(request)
        for end in sorted(self._planned(request, limit)) if tokens.start < request.num_prompt_tokens else ():
            if checkpoint := self._hold(tables, end, tokens, snapshots):
                account.passed.add(end)
                account.in_prompt.append(checkpoint)
        end = tokens.stop // self._size
        is_new = tokens.start < end * self._size and self._format.count_chunks(request.num_prompt_tokens) < end <= limit
        # These are held for long. After a preemption, they may be just the blocks that it lacks.
        has_room = (
            self._blocks.get_num_free_blocks() >= SPARE_STATES * len(self._states) and not request.num_preemptions
        )
        if is_new and self._follows_replies and has_room:
            self._release([each for each in account.in_reply if each.end >= end])  # Their drafts were rejected.
            account.in_reply = [each for each in account.in_reply if each.end < end]
            account.in_reply += filter(None, [self._hold(tables, end, tokens, snapshots)])

    def take_due(self, request: Request, num_certain: int, *, has_ended: bool) -> list[Checkpoint]:
        """Those to store, now that this many chunks are certain. The caller must free their blocks."""
        account = self._account(request)
        due = [each for each in account.in_prompt if each.end <= num_certain]
        account.in_prompt = [each for each in account.in_prompt if each.end > num_certain]
        certain = [each for each in account.in_reply if each.end <= num_certain]
        self._release(certain[:-1])
        del account.in_reply[: len(certain[:-1])]
        if has_ended and certain:
            account.passed.add(certain[-1].end)
            due.append(account.in_reply.pop(0))
        return due

    def drop(self, request_id: str) -> None:
        """Give up what it holds."""
        if account := self._accounts.get(request_id):
            self._release(account.in_prompt + account.in_reply)
            account.in_prompt = []
            account.in_reply = []

    def forget(self, request: Request, turn: FinishedRequest) -> FinishedRequest:
        """Returns its turn, with where it loaded or kept one."""
        self.drop(request.request_id)
        account = self._accounts.pop(request.request_id, _RequestCheckpoints())
        ends = sorted(end for end in account.passed if end <= len(turn.keys))
        first = self._format.count_chunks(request.num_prompt_tokens - OPENING_TOKENS)
        own = [end for end in ends if end >= first and end % self._stride and end != account.fork]
        return turn._replace(checkpoints=ends, own_ends=own)

    def _account(self, request: Request) -> _RequestCheckpoints:
        return self._accounts.get(request.request_id) or self._accounts.setdefault(
            request.request_id, _RequestCheckpoints()
        )

    def _planned(self, request: Request, limit: int) -> set[int]:
        account = self._account(request)
        count = self._format.count_chunks
        last = min(count(request.num_prompt_tokens), limit)
        strides = range(self._stride, last, self._stride)
        ends = {*strides, account.fork, count(request.num_prompt_tokens - OPENING_TOKENS), last}
        return {end for end in ends - account.passed if 0 < end <= last}

    def _hold(self, tables: Tables, end: int, tokens: range, snapshots: list[StateSnapshot]) -> Checkpoint | None:
        """None if the request has no such window or state after this step, or the engine has no room for a copy."""
        num_tokens = end * self._size
        groups = self._geometry.groups
        # A state is at hand where this step ends. So is one where it begins, if that fills its block: the request then
        # goes on in the next block, and leaves it as it is.
        is_left = num_tokens == tokens.start and all(num_tokens % groups[i].block_tokens == 0 for i in self._states)
        if num_tokens > tokens.stop or (self._states and num_tokens < tokens.stop and not is_left):
            return None
        numbers = [number for number in self.slices(tables, end) if number != EMPTY]
        is_gone = any(self._blocks.blocks[self._geometry.block_of(number)].is_null for number in numbers)
        if is_gone or self._blocks.get_num_free_blocks() < len(self._states):
            return None
        spares = self._blocks.get_new_blocks(len(self._states))
        spare_ids = {index: spare.block_id for index, spare in zip(self._states, spares, strict=True)}
        snapshots += [StateSnapshot(i, self._state_block(tables, i, end), spare_ids[i]) for i in self._states]
        slices = self.slices(tables, end, spares=spare_ids)
        block_ids = dict.fromkeys(self._geometry.block_of(number) for number in slices if number != EMPTY)
        blocks = [self._blocks.blocks[block_id] for block_id in block_ids]
        self._blocks.touch(blocks)
        self._blocks.free_blocks(spares)  # They are among `blocks`, so each is now held once, like the rest.
        return Checkpoint(end, slices, blocks)

    def _release(self, checkpoints: list[Checkpoint]) -> None:
        for checkpoint in checkpoints:
            self._blocks.free_blocks(reversed(checkpoint.blocks))

    def _window(self, group: int, end: int) -> range:
        """The tokens that the group keeps there, from the start of a block."""
        num_tokens = end * self._size
        size = self._geometry.groups[group].block_tokens
        return range(self._managers[group].get_num_skipped_tokens(num_tokens) // size * size, num_tokens)

    def _state_block(self, tables: Tables, group: int, end: int) -> int:
        return tables[group][(end * self._size - 1) // self._geometry.groups[group].block_tokens]
