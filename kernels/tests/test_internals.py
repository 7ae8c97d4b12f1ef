"""Each private name of torch that the kernels use still exists and means what it did."""

import contextlib
import ctypes
import weakref
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from fewbits.kernels import _internals


def inside(context):
    def run(probe):
        with context():
            probe()

    return run


def through(transform):
    return lambda probe: transform(lambda x: (probe(), x.sum())[1], torch.ones(2))


# How to call a function in each mode, and whether that mode takes derivatives its own way.
MODES = {
    "dispatch mode": (inside(lambda: FlopCounterMode(display=False)), False),
    "autocast": (inside(lambda: torch.autocast("cpu")), False),
    "profiler": (inside(torch.autograd.profiler.profile), False),
    "jit.trace": (through(lambda f, x: torch.jit.trace(f, x, check_trace=False)), False),
    "forward mode": (inside(forward_ad.dual_level), True),
    "func.grad": (through(lambda f, x: torch.func.grad(f)(x)), True),
    "vmap": (through(lambda f, x: torch.vmap(f)(x)), True),
}


def state():
    return _internals.is_intercepted(), _internals.is_transformed()


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_is_noticed_while_it_is_active(mode):
    (run, transformed), seen = MODES[mode], []
    run(lambda: seen.append(state()))
    assert seen == [(True, transformed)]
    assert state() == (False, False)


def test_below_autograd_an_op_needs_no_derivative_of_its_own():
    seen = []

    class Probe(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            seen.append(_internals.is_transformed())
            return torch.ones(2)

    with forward_ad.dual_level():
        torch.Tensor._make_wrapper_subclass(Probe, (2,)).neg()
    assert seen == [False]


@pytest.mark.parametrize("holds", [True, False])
def test_the_assertion_carries_its_message(holds):
    with contextlib.nullcontext() if holds else pytest.raises(RuntimeError, match="the rule"):
        _internals.assert_on_device(torch.tensor(holds), "the rule")


def test_the_scaled_matmul_takes_codes_and_then_scales():
    codes = torch.empty(16, 32, dtype=torch.float8_e4m3fn, device="meta")
    scales = torch.empty(16, 1, device="meta"), torch.empty(1, 16, device="meta")
    product = _internals.scaled_mm(codes, codes.T, *scales, bias=None, out_dtype=torch.bfloat16)
    assert (product.shape, product.dtype) == ((16, 16), torch.bfloat16)


def test_torchs_library_can_be_opened():
    assert ctypes.CDLL(_internals.TORCH_LIBRARY).PyInit__C


def test_torch_declares_the_getter_of_raw_streams():
    """A CPU build lacks the function, but its type stubs are those of every build."""
    stubs = Path(torch.__file__).parent / "_C" / "__init__.pyi"
    assert "def _cuda_getCurrentRawStream(" in stubs.read_text("utf-8")


def test_the_raw_stream_is_the_current_one(gpu):
    with torch.cuda.stream(stream := torch.cuda.Stream(gpu)):
        assert _internals.current_cuda_stream(gpu.index) == stream.cuda_stream


def test_views_share_the_native_storage_but_not_the_native_tensor():
    tensor = torch.ones(4)
    view = tensor[1:]
    ours, its = _internals.native_objects_of(tensor), _internals.native_objects_of(view)
    assert ours[0] != its[0]
    assert ours[1] == its[1] > 0


def test_a_change_of_form_is_noticed_and_no_tensor_is_kept_alive():
    square = torch.ones(2, 2)
    fits, reference = _internals.same_forms_as((square, torch.ones(3))), weakref.ref(square)
    assert fits(square + 1, torch.zeros(3))
    for other in square.T, square.half(), square[:1], square.flatten(), square.to("meta"):
        assert not fits(other, torch.ones(3))
    del square, other
    assert reference() is None
