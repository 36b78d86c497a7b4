"""Takes recurrent layers back to the last accepted token.

A step with drafts leaves the state after its j-th token in column c + j of the block table, where c is the column of
its last draft. With blocks of 4 tokens, a step over positions 3 to 6 that keeps 3, 4 and 5:

    column      0      1    2    3    4
    written            3    4    5    6
    settled     3      5
"""

from typing import Any

from vllm.v1.kv_cache_interface import MambaSpec

from memplane.engine.cpu.limits import refuse_drafts_longer_than_a_block
from memplane.engine.cpu.speculation.step import Advance


def moves(advance: Advance, block_size: int) -> list[tuple[int, int]]:
    """Return the copies to make, in order, as (from, to) columns.

    The last kept token's state goes to that token's block. Before that, a block that the kept tokens went past gets
    the state at its end, which is what the prefix cache takes it to hold.
    """
    first_column = (advance.scheduled_end - 1) // block_size
    positions = [p for p in range(advance.start, advance.end) if (p + 1) % block_size == 0 or p + 1 == advance.end]
    copies = [(first_column + position - advance.start, position // block_size) for position in positions]
    return [(source, target) for source, target in copies if source != target]


class RecurrentStates:
    def __init__(self, runner: Any) -> None:
        layers = runner.compilation_config.static_forward_context
        self._model_state = runner.model_state
        self._groups = []
        for group, table in zip(
            runner.kv_cache_config.kv_cache_groups, runner.block_tables.block_tables_np, strict=True
        ):
            names = [name for name, spec in group.kv_cache_specs.items() if isinstance(spec, MambaSpec)]
            if names:
                refuse_drafts_longer_than_a_block(runner.vllm_config.num_speculative_tokens, group.block_size)
                self._groups.append((group.block_size, table, [layers[name] for name in names]))

    def settle(self, advance: Advance) -> None:
        """Call for each request whose step had drafts."""
        for block_size, table, layers in self._groups:
            blocks = table[advance.row]
            for source, target in moves(advance, block_size):
                for layer in layers:
                    for state in layer.kv_cache:
                        state[blocks[target]] = state[blocks[source]]
            if self._model_state.prefix_caching:  # vLLM starts the next step by copying from this column.
                self._model_state._mamba_state_idx[advance.row] = (advance.end - 1) // block_size
