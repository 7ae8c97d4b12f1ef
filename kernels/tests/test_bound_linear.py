import pytest
import torch
from samples import DTYPES, SCHEMES, assert_same_bits, weights
from torch.utils.flop_counter import FlopCounterMode

from fewbits.kernels import BoundLinear, backend, packed_linear, quantize_blocks

pytestmark = pytest.mark.usefixtures("library")


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_gives_the_bits_of_packed_linear(scheme, dtype):
    packed, _ = quantize_blocks(weights(6, 70), scheme)
    for shape in (70,), (1, 1, 70), (2, 3, 70):
        for bias in None, weights(6, dtype=torch.float16):
            x = weights(*shape, dtype=dtype)
            assert_same_bits(BoundLinear(packed)(x, bias), packed_linear(x, packed, bias))


def test_it_declines_whatever_is_unusual_or_invalid():
    packed, _ = quantize_blocks(weights(6, 6), SCHEMES[0])
    bound, good = BoundLinear(packed), weights(6)
    for odd in (
        *(weights(12)[::2], weights(5), weights(0, 6), torch.tensor(1.0), torch._neg_view(good)),
        torch._efficientzerotensor(6),
        *(good.double(), good.to("meta"), good.to_sparse(), good.clone().requires_grad_()),
    ):
        assert bound(odd) is None
        assert bound(good, odd) is None
    for context in backend("reference"), torch.autocast("cpu"), FlopCounterMode(display=False):
        with context:
            assert bound(good) is None
    assert BoundLinear(packed._replace(codes=packed.codes.T.contiguous().T))(good) is None
