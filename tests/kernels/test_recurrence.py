import pytest
import torch
from torch.nn import functional

from memplane.kernels.recurrence import Updates, recur, recur_reference


@pytest.mark.parametrize("num_tokens", [1, 2, 63, 64, 65, 200])
@pytest.mark.parametrize("is_delta", [False, True])
@pytest.mark.parametrize("decay_rate", [0.01, 50.0])
def test_chunks_equal_one_token_at_a_time(num_tokens, is_delta, decay_rate):
    torch.manual_seed(0)
    query, key = functional.normalize(torch.randn(2, num_tokens, 3, 7), dim=-1)
    log_decay = -decay_rate * torch.rand(num_tokens, 3) ** 8
    beta = torch.rand(num_tokens, 3) if is_delta else None
    updates = Updates(query, key, torch.randn(num_tokens, 3, 5), log_decay, beta)
    state = torch.randn(3, 5, 7)
    given = state.clone()
    # Both sum up to 200 terms near 1 in float32, in different orders.
    torch.testing.assert_close(recur(updates, given), recur_reference(updates, state), atol=3e-5, rtol=0)
    assert torch.equal(given, state)


@pytest.mark.parametrize(("beta", "read"), [(None, [3.0, 8.0]), (torch.ones(2, 1), [3.0, 5.0])])
def test_a_second_value_under_one_key_adds_in_mamba_and_replaces_in_a_delta_net(beta, read):
    ones = torch.ones(2, 1, 1)
    updates = Updates(ones, ones, torch.tensor([3.0, 5.0]).view(2, 1, 1), torch.zeros(2, 1), beta)
    assert recur(updates, torch.zeros(1, 1, 1))[0].flatten().tolist() == read
