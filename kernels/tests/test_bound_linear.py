import copy
import dataclasses
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samples import DTYPES, SCHEMES, assert_same_bits, weights
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode

from fewbits.kernels import (
    BoundLinear,
    _bound_linear,
    backend,
    dequantize_blocks,
    packed_linear,
    quantize_blocks,
)
from fewbits.kernels._backends import cpu, cuda, reference


@pytest.fixture(params=["cpu", "as a gpu"])
def bind(request):
    """The GPU's route is taken with CPU tensors, whose kernels stand in for it."""
    request.getfixturevalue("library")
    if request.param == "cpu":
        return BoundLinear
    monkeypatch, bind = request.getfixturevalue("monkeypatch"), _bound_linear._bind

    def on_gpu(packed, activations):
        binding = bind(packed, activations)
        return dataclasses.replace(binding, call=None, gpu=binding.call and packed.codes.device)

    monkeypatch.setattr(cuda, "linear", cpu.linear)
    monkeypatch.setattr(cuda, "prepare_linear", lambda *_: None)  # test_cuda_driver.py has those
    monkeypatch.setattr(_bound_linear, "_bind", on_gpu)
    return BoundLinear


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


def nvfp4(rows=6, seed=0):
    return quantize_blocks(weights(rows, 64, seed=seed) * (1 + seed), SCHEMES[0])[0]


def regrown(tensor, new):
    tensor.resize_(1 << 20).resize_(new.shape).copy_(new)


def restored(tensor, new):
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(new.nbytes)
    tensor.copy_(new)


# Each gives a tensor other memory, which holds new values.
MOVES = {
    "share_memory_": lambda tensor, new: tensor.share_memory_().copy_(new),
    "set_": torch.Tensor.set_,
    "data": lambda tensor, new: setattr(tensor, "data", new),
    "swap_tensors": torch.utils.swap_tensors,
    "resize_": regrown,
    "offloading": restored,
}
PARTS = "codes", "scales", "global_scale"


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("part", PARTS)
def test_it_follows_a_weight_to_other_memory(bind, move, part):
    packed, x = nvfp4(), weights(64)
    before = (bound := bind(packed))(x)
    MOVES[move](getattr(packed, part), getattr(nvfp4(seed=1), part))
    assert_same_bits(bound(x), packed_linear(x, packed))
    assert not torch.equal(bound(x), before)


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("name", [*PARTS, "x", "out", "bias"])
def test_between_follows_each_tensor_to_other_memory(monkeypatch, move, name):
    def tensors(packed, seed):
        x, out, bias = (weights(size, seed=seed) for size in (64, 6, 6))
        return packed._asdict() | {"x": x, "out": out, "bias": bias}

    ours, others = tensors(packed := nvfp4(), 0), tensors(nvfp4(seed=1), 1)
    call = BoundLinear(packed).between(ours["x"], ours["out"], ours["bias"])
    MOVES[move](ours[name], others[name])
    monkeypatch.delattr(_bound_linear, "packed_linear")  # it is bound again
    call()
    assert_same_bits(ours["out"], packed_linear(ours["x"], packed, ours["bias"]))


def test_it_follows_a_weight_that_loses_rows_at_the_same_address(bind):
    packed, x = nvfp4(), weights(64)
    expected = (bound := bind(packed))(x)
    packed.codes.resize_(4, 32)
    assert bound(x) is None
    packed.scales.resize_(4, 4)
    assert_same_bits(bound(x), expected[:4])


@pytest.mark.parametrize("part", PARTS[:2])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda part: part.resize_(len(part) - 1, part.shape[1]),
        lambda part: part.as_strided_(part.shape, (1, len(part))),
        lambda part: part.untyped_storage().resize_(0),
        lambda part: part.untyped_storage().resize_(3),
        lambda part: torch.utils.swap_tensors(part, torch.ones(part.shape).to_sparse()),
    ],
    ids=["shorter", "transposed", "freed", "shrunk", "sparse"],
)
def test_it_declines_a_weight_that_has_become_unreadable(bind, part, spoil):
    packed, x = nvfp4(), weights(64)
    bound = bind(packed)
    assert bound(x) is not None
    spoil(getattr(packed, part))
    assert bound(x) is None


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("part", PARTS)
def test_a_freed_weight_raises(part):
    packed, x, out = nvfp4(), weights(64), weights(6)
    call = BoundLinear(packed).between(x, out)
    getattr(packed, part).untyped_storage().resize_(0)
    for use in call, lambda: packed_linear(x, packed), lambda: dequantize_blocks(packed):
        with pytest.raises(RuntimeError, match="freed"):
            use()


@pytest.mark.usefixtures("library")
def test_between_takes_the_usual_way_for_what_it_can_no_longer_bind():
    packed, x, out = nvfp4(), weights(64), weights(6)
    call = BoundLinear(packed).between(x, out)
    x.set_(weights(128, seed=1)[::2])
    call()
    assert_same_bits(out, packed_linear(x, packed))
    out.set_(weights(2, 6))
    with pytest.raises(ValueError, match="shape"):
        call()
    out.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        call()


@pytest.mark.usefixtures("library")
def test_between_follows_the_back_end_and_the_number_of_threads(monkeypatch):
    call, seen = BoundLinear(nvfp4()).between(weights(64), weights(6)), []
    monkeypatch.setattr(reference, "linear", lambda *_: seen.append("reference"))
    monkeypatch.setattr(cpu, "bind_linear", lambda *_: lambda: seen.append("bound again"))
    call()
    monkeypatch.setattr(_bound_linear, "get_num_threads", lambda: torch.get_num_threads() + 1)
    call()
    with backend("reference"):
        call()
    assert seen == ["bound again", "reference"]


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("between", [False, True])
def test_the_memory_of_the_last_call_outlives_a_move(between):
    """Another thread may point a tensor elsewhere while the kernel reads it."""
    packed, x, out = nvfp4(), weights(64), weights(6)
    bound = BoundLinear(packed)
    call, tensor = (bound.between(x, out), out) if between else (lambda: bound(x), packed.codes)
    call()
    memory = StorageWeakRef(tensor.untyped_storage())
    tensor.set_(tensor.clone())
    assert not memory.expired()
    call()
    assert memory.expired()


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
def test_a_copy_reads_its_own_weight(duplicate):
    packed, x = nvfp4(), weights(64)
    expected = (bound := BoundLinear(packed))(x)
    clone = duplicate(bound)
    packed.codes.zero_()
    assert_same_bits(clone(x), expected)


@pytest.mark.usefixtures("library")
def test_threads_share_one_instance():
    packed, inputs = nvfp4(256), [weights(1 + seed % 3, 64, seed=seed) for seed in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for x, out in zip(inputs, pool.map(BoundLinear(packed), inputs), strict=True):
            assert_same_bits(out, packed_linear(x, packed))


class Subclass(torch.Tensor):
    """It has ordinary memory, but may give ops another meaning."""


def test_it_declines_tensor_subclasses(bind):
    packed, x, bias = nvfp4(), weights(64), weights(6)
    assert bind(packed)(x.as_subclass(Subclass)) is None
    assert bind(packed)(x, bias.as_subclass(Subclass)) is None
    assert bind(packed._replace(codes=packed.codes.as_subclass(Subclass)))(x) is None


@pytest.mark.usefixtures("library")
def test_between_declines_a_parameter_as_its_output():
    out = torch.nn.Parameter(weights(6), requires_grad=False)
    assert BoundLinear(nvfp4()).between(weights(64), out) is None


def test_it_declines_an_empty_slice_and_a_tensor_on_another_device(bind, monkeypatch):
    bound, x = bind(nvfp4()), weights(2, 64)
    assert bound(x[1:1]) is None
    # A meta tensor's address is zero, which would be declined on that ground alone.
    elsewhere = x.to("meta")
    monkeypatch.setattr(elsewhere, "data_ptr", x.data_ptr)
    assert bound(elsewhere) is None


def test_an_invalid_weight_is_refused_at_once():
    with pytest.raises(ValueError, match="packed codes"):
        BoundLinear(nvfp4()._replace(cols=32))
