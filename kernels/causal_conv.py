"""The short convolution over tokens that comes before a recurrence. Each channel has its own filter.

Shapes: T = new tokens, W = width of a filter, S = W - 1 + T (the inputs before the new tokens, then theirs),
C = channels.
"""

from torch import Tensor


def causal_conv(inputs_SC: Tensor, filters_CW: Tensor, bias_C: Tensor | None) -> Tensor:
    """Return [T, C] in float32. A filter's last weight is for the token itself."""
    filters_WC = filters_CW.T.float().contiguous()
    num_new = len(inputs_SC) - len(filters_WC) + 1
    output_TC = inputs_SC[:num_new] * filters_WC[0]
    for shift in range(1, len(filters_WC)):
        output_TC.addcmul_(inputs_SC[shift : shift + num_new], filters_WC[shift])
    return output_TC if bias_C is None else output_TC.add_(bias_C)
