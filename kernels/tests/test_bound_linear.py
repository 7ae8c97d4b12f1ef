import weakref

import pytest
import torch
from samples import DTYPES, SCHEMES, assert_same_bits, weights
from torch.utils.flop_counter import FlopCounterMode

from fewbits.kernels import BoundLinear, _cpu, _cuda, backend, packed_linear, quantize_blocks


@pytest.fixture(params=["cpu", "as a gpu"])
def bind(request):
    """The GPU's route is taken with CPU tensors, whose kernels stand in for it."""
    request.getfixturevalue("library")
    if request.param == "cpu":
        return BoundLinear
    request.getfixturevalue("monkeypatch").setattr(_cuda, "linear", _cpu.linear)

    def bind(packed):
        bound = BoundLinear(packed)
        bound._gpu = bound._call and packed.codes.device
        return bound

    return bind


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_gives_the_bits_of_packed_linear(bind, scheme, dtype):
    packed, _ = quantize_blocks(weights(6, 70), scheme)
    for shape in (70,), (1, 1, 70), (2, 3, 70):
        for bias in None, weights(6, dtype=torch.float16):
            x = weights(*shape, dtype=dtype)
            assert_same_bits(bind(packed)(x, bias), packed_linear(x, packed, bias))


def test_it_declines_whatever_is_unusual_or_invalid(bind):
    packed, _ = quantize_blocks(weights(6, 6), SCHEMES[0])
    bound, good = bind(packed), weights(6)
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
    assert bind(packed._replace(codes=packed.codes.T.contiguous().T))(good) is None


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_between_follows_its_input_and_keeps_its_tensors_alive(dtype):
    packed, _ = quantize_blocks(weights(6, 70), SCHEMES[0])
    x, out = torch.zeros(2, 70, dtype=dtype), torch.zeros(2, 6, dtype=dtype)
    bias = weights(6)
    call, alive = BoundLinear(packed).between(x, out, bias), weakref.ref(bias)
    del bias
    for seed in range(2):
        x.copy_(weights(2, 70, seed=seed))
        call()
        assert_same_bits(out, packed_linear(x, packed, alive()))


@pytest.mark.usefixtures("library")
def test_between_declines_an_output_that_it_cannot_fill():
    bound, x = BoundLinear(quantize_blocks(weights(6, 6), SCHEMES[0])[0]), weights(6)
    for odd in weights(12)[::2], weights(5), x.half(), x.to("meta"), x.clone().requires_grad_():
        assert bound.between(x, odd) is None
    assert bound.between(weights(5), x) is None
    with backend("reference"):
        assert bound.between(x, x.clone()) is None
