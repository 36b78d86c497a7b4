import pytest
import torch
from torch.nn import functional

from memplane.kernels.causal_conv import causal_conv


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("num_new", "width", "has_bias"), [(1, 4, True), (2, 4, False), (70, 3, True)])
def test_the_convolution_equals_torchs(num_new, width, has_bias, dtype):
    torch.manual_seed(0)
    inputs, filters = torch.randn(width - 1 + num_new, 5).to(dtype), torch.randn(5, width).to(dtype)
    bias = torch.randn(5) if has_bias else None
    expected = functional.conv1d(inputs.T.float(), filters[:, None].float(), bias, groups=5).T
    torch.testing.assert_close(causal_conv(inputs, filters, bias), expected)
