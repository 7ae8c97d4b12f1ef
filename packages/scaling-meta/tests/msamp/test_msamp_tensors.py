import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_bitwise

from fewbits.scaling_meta import ModelState, msamp
from fewbits.scaling_meta.msamp import Dtypes, Floating, ScalingMeta, ScalingTensor, TypeCast

E4M3, E5M2, HALF = Dtypes.kfloat8_e4m3, Dtypes.kfloat8_e5m2, Dtypes.kfloat16
qtypes = st.sampled_from(list(Floating.qfp_max))
ADDED = {torch.Tensor: ("cast", "fused_cast_transpose"), torch: ("fp8e4m3", "fp8e5m2")}


@pytest.fixture(autouse=True, scope="module")
def _patched():
    assert not any(hasattr(owner, name) for owner, names in ADDED.items() for name in names)
    msamp.patch_torch()
    yield
    for owner, names in ADDED.items():
        for name in names:
            delattr(owner, name)


@given(qtypes, st.integers(-60, 60), st.sampled_from([(), (0, 3), (5,), (2, 3, 7)]))
def test_a_cast_is_torchs_rounding_under_the_largest_power_of_two(qtype, exponent, shape):
    x = torch.randn(shape) * 2.0**exponent
    scale = 1.0
    if x.numel() and qtype in (E4M3, E5M2, HALF):
        scale = 2.0 ** math.floor(math.log2(torch.finfo(qtype.value).max / x.abs().max().item()))
    tensor = x.cast(qtype)
    assert (tensor.dtype, tensor.shape) == (Dtypes.get_dtype_from_qtype(qtype), shape)
    assert_bitwise(tensor.float(), (x * scale).to(qtype.value).float() / scale)


@given(qtypes, st.sampled_from([0.25, -8.0, 0.0]))
def test_the_methods_agree_with_those_of_the_decoded_tensor(qtype, factor):
    tensor = torch.randn(3, 5).cast(qtype)
    plain, view, copy = tensor.float(), tensor.t(), tensor.clone()
    tensor.mul_(torch.tensor([factor])).div_(2)
    assert_bitwise(copy.float(), plain)
    plain = plain * factor / 2
    assert_bitwise(view.float(), plain.t())
    for name in "abs", "min", "max", "flatten", "contiguous", "detach", "cpu", "half", "isnan":
        assert_bitwise(getattr(tensor, name)().float(), getattr(plain, name)().float())
    assert_bitwise(tensor.to("cpu", torch.bfloat16), plain.bfloat16())
    assert_bitwise(copy.copy_(tensor).cast_(Dtypes.kfloat32).float(), plain)
    assert not tensor.zero_().float().any()


@given(qtypes, st.sampled_from([1.0, math.inf, -math.inf, math.nan]))
def test_grad_scalers_check_sees_what_is_not_finite(qtype, last):
    grads, found = [torch.tensor([2.0, last]).cast(qtype), torch.ones(1)], torch.zeros(1)
    assert grads[0].has_inf_or_nan() == (last != 1)
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found, torch.tensor([0.25]))
    assert (found.item(), grads[0].float()[0], grads[1]) == (last != 1, 0.5, 0.25)


def test_casts_with_one_meta_keep_their_own_scales():
    meta = ScalingMeta(E4M3)
    small, large = (torch.tensor([size]).cast(E4M3, meta) for size in (1.0, 4096.0))
    assert (small.float(), large.float(), meta.amax[0], meta.scale) == (1, 4096, 4096, 1 / 16)
    with ScalingMeta.in_time_scaling_context(False):
        codes, transposed = TypeCast.cast_to_fp8(torch.tensor([[1e6, 32]]), meta, False, True)
        assert torch.tensor([1e6]).cast(HALF).float() > 9e5
    assert TypeCast.cast_from_fp8(codes, meta, HALF).tolist() == [[448 * 16, 32]]
    assert torch.equal(transposed, codes.T)
    assert meta.is_in_time_scaling()


def test_a_registered_meta_warms_up_and_then_scales_by_its_history():
    module, state = msamp.ScalingModule(), ModelState()
    module.scaling_metas = {"input": (meta := ScalingMeta(E4M3, window_size=2))}
    state.register_scaling_metas(module)
    tensors = []
    for size in 1, math.inf, 8, 64, 1:
        tensors.append(ScalingTensor(TypeCast.cast_to_fp8(torch.tensor(size * 1.0), meta), meta))
        state.update()
    values = torch.stack([tensor.float() for tensor in tensors])
    assert values.nan_to_num(-1).tolist() == [1, -1, 8, 448 / 32, 1]
    assert meta.amax.tolist() == [1, 64]


def test_hooks_all_see_the_same_value_until_they_are_removed():
    manager, seen = msamp.HookManager(), []
    first, _ = (manager.register_hook(lambda _, x, y: seen.append(y) or 5) for _ in range(2))
    manager(1), first.remove(), manager(2)
    assert seen == [1, 1, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.cast(Dtypes.kbyte), "qtype must be"),
        (lambda x: x.cast(E5M2, ScalingMeta(E4M3)), "the meta is for"),
        (lambda x: x.fused_cast_transpose(HALF), "must be FP8"),
        (lambda x: x.cast(E4M3).mul_(x), "one number, not 2"),
        (lambda x: x.cast(E4M3).to(torch.uint8), "takes one of"),
        (lambda x: x.cast(E4M3).copy_(x.cast(E5M2)), "takes a ScalingTensor of"),
        (lambda x: torch.sin(x.cast(HALF)), "torch.sin"),
        (lambda x: x.cast(HALF).sum(), r"Call .float\(\) first"),
    ],
)
def test_it_is_refused(call, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        call(torch.ones(2))
