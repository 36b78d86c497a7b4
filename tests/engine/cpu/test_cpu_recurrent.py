"""Where the recurrent layers read and write their state, which the runner and the KV connector rely on."""

from types import SimpleNamespace

import pytest
import torch

BLOCK_TOKENS = 8
BLOCKS = [7, 3, 9, 1, 5, 2]
NUM_CHANNELS = 4 * 3 + 2 * 5  # Values, then one group's key and query.


@pytest.fixture
def mamba(cpu_environment, monkeypatch):
    """A Mamba 2 layer with one sequence. Its cache is full of NaN, and has room for two drafts."""
    from memplane.engine.cpu import recurrent

    torch.manual_seed(0)
    layer = SimpleNamespace(
        prefix="mixer",
        num_heads=4,
        head_dim=3,
        n_groups=1,
        ssm_state_size=5,
        tped_intermediate_size=12,
        tped_conv_size=NUM_CHANNELS,
        tped_dt_size=4,
        conv1d=SimpleNamespace(weight=torch.randn(NUM_CHANNELS, 1, 4), bias=None),
        A=-torch.rand(4) / 10,
        D=torch.rand(4),
        dt_bias=torch.zeros(4),
        kv_cache=(torch.full((10, 3 + 2, NUM_CHANNELS), torch.nan), torch.full((10, 4, 3, 5), torch.nan)),
    )
    projected = torch.randn(30, 12 + NUM_CHANNELS + 4)
    builder = recurrent.RunBuilder(SimpleNamespace(block_size=BLOCK_TOKENS), ["mixer"], None, torch.device("cpu"))

    def step(start, end, *, is_prefilling=True):
        batch = SimpleNamespace(
            query_start_loc=torch.tensor([0, end - start]),
            seq_lens=torch.tensor([end]),
            block_table_tensor=torch.tensor([BLOCKS]),
            is_prefilling=torch.tensor([is_prefilling]),
        )
        context = SimpleNamespace(attn_metadata={"mixer": builder.build(0, batch)})
        monkeypatch.setattr(recurrent, "get_forward_context", lambda: context)
        output = torch.empty(end - start, 12)
        recurrent.TorchMamba2.conv_ssm_forward(layer, projected[start:end], output)
        return output

    def state(column):
        conv, recurrence = layer.kv_cache
        return conv[BLOCKS[column], :3].clone(), recurrence[BLOCKS[column]].clone()

    def move(source, target):
        for states in layer.kv_cache:
            states[BLOCKS[target]] = states[BLOCKS[source]]
            states[BLOCKS[source]] = torch.nan

    return SimpleNamespace(step=step, state=state, move=move)


@pytest.mark.parametrize("num_computed", [1, 2, 8, 13])
def test_a_sequence_goes_on_from_a_state_put_in_its_last_column_at_any_token(num_computed, mamba):
    expected_output, expected_state = mamba.step(0, 24)[num_computed:], mamba.state(2)
    mamba.step(0, num_computed)
    mamba.move((num_computed - 1) // BLOCK_TOKENS, 2)
    torch.testing.assert_close(mamba.step(num_computed, 24), expected_output, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(mamba.state(2), expected_state, atol=1e-4, rtol=1e-4)


def test_verifying_drafts_leaves_the_state_after_each_token_in_a_column_of_its_own(mamba):
    expected_states = []
    for end in (11, 12, 13):
        expected_output = mamba.step(0, end)[10:]
        expected_states.append(mamba.state(1))
    mamba.step(0, 10)
    torch.testing.assert_close(mamba.step(10, 13, is_prefilling=False), expected_output, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close([mamba.state(column) for column in (1, 2, 3)], expected_states, atol=1e-4, rtol=1e-4)
