import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import FREQUENCIES, Model, assert_intact, assert_same
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules import module as torch_module

from fewbits.dtype_guard import (
    DTypeInvariantTensor,
    guard,
    ignore_init_on_device_and_dtype,
    init_on_device_and_dtype,
)

BF16 = torch.bfloat16


def placement(tensor):
    return tensor.device.type, tensor.dtype


def test_floating_tensors_take_the_dtype_and_invariant_ones_keep_theirs(device, conversion_mode):
    with init_on_device_and_dtype(device=device, dtype=BF16):
        model = Model(DTypeInvariantTensor)
        model.norm = nn.BatchNorm1d(2)
        model.register_buffer("turns", torch.tensor([1j]))
        model.register_buffer("unset", None)
        assert model.linear.weight.dtype == model.norm.running_var.dtype == BF16
    assert {tensor.device for tensor in model.state_dict().values()} == {device}
    assert_intact(model)
    assert type(model.rotary.inv_freq) is type(model.rotary.scale) is DTypeInvariantTensor
    assert (model.steps.tolist(), model.turns.tolist()) == ([2**40 + 1], [1j])
    assert model(torch.arange(3, device=device)).dtype == BF16


def test_an_invariant_buffer_from_another_device_moves_and_can_be_written(device):
    tensor = DTypeInvariantTensor(torch.randn(3, 4, device=device))
    with init_on_device_and_dtype(device=torch.device("cpu"), dtype=BF16):
        module = nn.Module()
        module.register_buffer("buffer", tensor)
        module.buffer[0, 0] = 1
        assert module.buffer[0, 0] == 1
        assert placement(module.buffer) == ("cpu", torch.float32)


@pytest.mark.parametrize("target", ["cpu", "meta"])
@pytest.mark.parametrize("wrap", [torch.clone, DTypeInvariantTensor])
def test_ties_and_attributes_are_kept(target, wrap, conversion_mode):
    weight, table = nn.Parameter(wrap(torch.ones(2))), wrap(torch.ones(2))
    weight.note = "kept"
    with init_on_device_and_dtype(target, BF16):
        first, second = nn.Module(), nn.Module()
        for module in first, second:
            module.weight = weight
            module.register_buffer("table", table)
    assert first.weight is second.weight
    assert first.table is second.table
    expected = target, BF16 if wrap is torch.clone else torch.float32
    assert placement(first.weight) == placement(first.table) == expected
    assert (first.weight.note, type(first.table)) == ("kept", type(table))


def test_constants_are_computed_in_full_precision():
    with init_on_device_and_dtype(dtype=BF16):
        module, values = nn.Module(), torch.ones(2) / 3
        module.register_buffer("rough", values)
        module.register_buffer("exact", DTypeInvariantTensor(values))
    assert_same(module.exact, torch.ones(2) / 3)
    assert module.rough.dtype == BF16


class FilledLate(nn.Module):
    def __init__(self, role, fill):
        super().__init__()
        values = torch.zeros(2, device="cpu")
        self.values = role(values)
        fill(values)


@pytest.mark.parametrize("role", [nn.Parameter, nn.Buffer])
@pytest.mark.parametrize(
    "fill", [lambda t: t.fill_(5), lambda t: t.data.add_(5), lambda t: t.numpy().fill(5)]
)
def test_a_tensor_filled_after_registering_gets_its_values(role, fill, device, conversion_mode):
    with init_on_device_and_dtype(device, BF16):
        modules = [FilledLate(role, fill) for _ in range(2)]
    for module in modules:
        assert_same(module.values, torch.full((2,), 5, dtype=BF16))


@pytest.mark.parametrize("role", [nn.Parameter, nn.Buffer])
def test_full_precision_sources_do_not_pile_up(role):
    sources = []
    with init_on_device_and_dtype(dtype=BF16):
        modules = [
            FilledLate(role, lambda t: sources.append(StorageWeakRef(t.untyped_storage())))
            for _ in range(4)
        ]
        assert [source.expired() for source in sources[:-1]] == [True] * (len(modules) - 1)


def test_writes_to_both_a_buffer_and_its_source_are_an_error():
    def build():
        module, table = nn.Module(), torch.zeros(2)
        module.register_buffer("table", table)
        table[1], module.table[0] = 5, 4

    with pytest.raises(RuntimeError, match=r"Module\.table .* both were written"):
        init_on_device_and_dtype(dtype=BF16)(build)()


def test_guarded_tensors_of_an_earlier_model_are_not_cast():
    earlier = guard(Model(), "rotary")
    with init_on_device_and_dtype(dtype=BF16):
        module = nn.Module()
        module.scale = earlier.rotary.scale
        earlier.rotary.inv_freq = FREQUENCIES.clone()
    assert module.half().scale is earlier.rotary.scale
    assert_intact(earlier)


def test_meta_tensors_stay_meta_and_lazy_ones_stay_lazy():
    with init_on_device_and_dtype(dtype=BF16):
        empty, lazy = nn.Linear(2, 2, device="meta"), nn.LazyBatchNorm1d()
    assert placement(empty.weight) == ("meta", BF16)
    lazy(torch.ones(2, 3, dtype=BF16))
    assert lazy.weight.dtype == lazy.running_var.dtype == BF16
    assert lazy.weight.shape == lazy.running_var.shape == (3,)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_torchs_own_layers_run(grad_mode):
    with grad_mode(), init_on_device_and_dtype(dtype=BF16):
        layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
        model = nn.Sequential(layers, nn.BatchNorm1d(3), nn.LSTM(4, 4))
        output, _ = model(torch.ones(2, 3, 4, dtype=BF16))
    assert {parameter.dtype for parameter in model.parameters()} == {output.dtype} == {BF16}


def test_the_innermost_context_wins():
    with init_on_device_and_dtype("meta", BF16):
        with init_on_device_and_dtype("cpu", torch.float16):
            assert placement(nn.Linear(1, 1).weight) == ("cpu", torch.float16)
        assert placement(nn.Linear(1, 1).weight) == ("meta", BF16)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_it_is_undone_on_any_exit(error):
    with pytest.raises(error), init_on_device_and_dtype("meta", BF16):
        raise error
    assert placement(nn.Linear(1, 1).weight) == placement(torch.ones(1)) == ("cpu", torch.float32)
    for role in "parameter", "buffer", "module":
        assert not getattr(torch_module, f"_global_{role}_registration_hooks")


def test_other_threads_are_unaffected_and_may_leave_in_any_order():
    entered, left = threading.Event(), threading.Event()

    def build():
        before = placement(nn.Linear(1, 1).weight)
        with init_on_device_and_dtype(dtype=torch.float16):
            entered.set()
            assert left.wait(60)
            return before, placement(nn.Linear(1, 1).weight)

    with ThreadPoolExecutor(1) as pool:
        with init_on_device_and_dtype("meta", BF16):
            other = pool.submit(build)
            assert entered.wait(60)
            inside = placement(nn.Linear(1, 1).weight)
        after = placement(nn.Linear(1, 1).weight)
        left.set()
    assert (inside, after) == (("meta", BF16), ("cpu", torch.float32))
    assert other.result() == (("cpu", torch.float32), ("cpu", torch.float16))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": torch.int8}, ValueError, "must be floating, not torch.int8"),
        ({"dtype": "bf16"}, TypeError, "not 'bf16'"),
        ({"device": "gpu"}, RuntimeError, "gpu"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message), init_on_device_and_dtype(**options):
        pass
    assert placement(nn.Linear(1, 1).weight) == ("cpu", torch.float32)


def test_a_source_that_nobody_else_holds_is_not_copied_for_comparison(monkeypatch):
    monkeypatch.delattr("fewbits.dtype_guard._late_writes._Pair")
    with init_on_device_and_dtype("cpu", torch.bfloat16):
        assert nn.Linear(2, 2).weight.dtype == torch.bfloat16


def test_a_part_of_a_constructor_can_opt_out():
    with init_on_device_and_dtype(dtype=BF16):
        with ignore_init_on_device_and_dtype():
            router = nn.Linear(2, 2)
        model = nn.Sequential(router, nn.Linear(2, 2))
    assert [layer.weight.dtype for layer in model] == [torch.float32, BF16]
