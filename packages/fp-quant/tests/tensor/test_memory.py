"""Every route to raw memory gives the right values or an error. Most of these used to crash."""

import copy
import gc
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import packed_bytes
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fewbits.fp_quant import QuantizedTensor, dequantize_model, quantize, quantize_model
from fewbits.fp_quant._distributed.shard import QuantizedShard, Whole

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"
)
WRAPPERS = {
    "tensor": lambda w: w,
    "view": lambda w: w.view(6, 40),
    "shard": lambda w: QuantizedShard(w, Whole(w.scheme, 6, 1)),
}


@pytest.fixture
def weight():
    return quantize(torch.randn(6, 40), "nvfp4")


@pytest.fixture(params=WRAPPERS)
def wrapper(request, weight):
    return WRAPPERS[request.param](weight)


@pytest.fixture
def model():
    model = nn.Sequential(nn.Linear(40, 6), nn.Tanh()).eval()
    quantize_model(model, "nvfp4", progress=False)
    return model


@pytest.fixture(scope="module")
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


GIVE_VALUES = {
    "DLPack": torch.from_dlpack,
    "DLPack to NumPy": lambda w: torch.tensor(np.from_dlpack(w)),
    "NumPy": lambda w: torch.tensor(np.array(w)),
    "set_": lambda w: torch.empty(0).set_(w),
    "asarray": lambda w: torch.asarray(w, copy=True),
    "multiprocessing": lambda w: pickle.loads(ForkingPickler.dumps(w)),
}
RAISE = {
    "data_ptr": lambda w: w.data_ptr(),
    "untyped_storage": lambda w: w.untyped_storage(),
    "storage": lambda w: w.storage(),
    "set_ with strides": lambda w: torch.empty(0).set_(w, 0, (6, 40), (40, 1)),
    "apply_": lambda w: w.apply_(abs),
    "safetensors": lambda w: safetensors.torch.save({"weight": w}),
}


@pytest.mark.parametrize("route", GIVE_VALUES.values(), ids=GIVE_VALUES)
def test_routes_that_can_copy_give_the_values(weight, wrapper, route):
    assert torch.equal(route(wrapper), weight.dequantize())


@pytest.mark.parametrize("route", RAISE.values(), ids=RAISE)
def test_routes_that_need_an_address_name_the_way_out(wrapper, route):
    with pytest.raises(RuntimeError, match=r"dequantize\(\)|fp_quant\.save"):
        route(wrapper)


def test_a_dlpack_capsule_is_refused(wrapper):
    # The second message is torch's own, in its builds without CUDA.
    with pytest.raises(RuntimeError, match=r"dequantize\(\)|Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(wrapper)


@pytest.mark.parametrize("make", [torch.ones, lambda *shape: nn.Parameter(torch.ones(shape))])
def test_a_plain_tensor_refuses_it_as_data_and_stays_whole(wrapper, grad_mode, make):
    plain = make(6, 40)
    with pytest.raises(RuntimeError, match=r"nn\.Parameter\(quantized"):
        plain.data = wrapper
    assert plain.sum() == 240


@torch.no_grad()
def test_a_used_weight_takes_its_moved_copy_as_data_and_lets_go_of_the_old(model):
    weight, x = model[0].weight, torch.randn(2, 40)
    model(x), model(x)  # the second call takes the shortcut
    old, moved = weight.packed.codes, weight.to(torch.bfloat16)
    weight.data = moved
    old.zero_()
    assert (weight.dtype, packed_bytes(weight)) == (torch.bfloat16, packed_bytes(moved))
    assert all(torch.equal(F.linear(x, weight), F.linear(x, moved)) for _ in range(2))
    assert isinstance(weight, nn.Parameter)


COLLECTIVES = {
    "scatter": lambda w, out: dist.scatter(out, [w]),
    "gather": lambda w, out: dist.gather(w, [out]),
    "all_gather": lambda w, out: dist.all_gather([out], w),
    "all_to_all": lambda w, out: dist.all_to_all_single(out, w),
}


@pytest.mark.parametrize("collective", COLLECTIVES.values(), ids=COLLECTIVES)
def test_collectives_send_the_values_and_refuse_to_write(one_rank, weight, wrapper, collective):
    plain = torch.zeros(6, 40)
    collective(wrapper, plain)
    assert torch.equal(plain, weight.dequantize())
    with pytest.raises(RuntimeError, match="read-only"):
        collective(plain, wrapper)


SCRIPTS = {
    "script": lambda model, x: torch.jit.script(model),
    "trace": lambda model, x: torch.jit.trace(model, x),
    "freeze": lambda model, x: torch.jit.freeze(torch.jit.script(model)),
}


@needs_torchscript
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_torchscript_runs_and_saves_only_by_the_way_out(model, script, tmp_path):
    x, path = torch.randn(2, 40), tmp_path / "model.pt"
    scripted = script(model, x)
    torch.testing.assert_close(scripted(x), model(x))
    for target in path, io.BytesIO():
        with pytest.raises(RuntimeError, match="dequantize_model"):
            torch.jit.save(scripted, target)
    dequantize_model(model)
    torch.jit.save(script(model, x), path)
    torch.testing.assert_close(torch.jit.load(path)(x), scripted(x))


MOBILE_WRITERS = {
    "flatbuffer": lambda it, path: torch.jit.save_jit_module_to_flatbuffer(it, path),
    "flatbuffer in memory": lambda it, _: torch.jit.save_jit_module_to_flatbuffer(it, io.BytesIO()),
    "lite": lambda it, path: it._save_for_lite_interpreter(path),
    "lite flatbuffer": lambda it, path: it._save_for_lite_interpreter(path, _use_flatbuffer=True),
    "lite buffer": lambda it, _: it._save_to_buffer_for_lite_interpreter(_use_flatbuffer=True),
}


@needs_torchscript
@pytest.mark.parametrize("write", MOBILE_WRITERS.values(), ids=MOBILE_WRITERS)
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_torchscripts_writers_for_mobile_name_the_way_out(model, script, write, tmp_path):
    scripted = script(model, torch.randn(2, 40))
    with pytest.raises(RuntimeError, match="dequantize_model"):
        write(scripted, str(tmp_path / "model.ptl"))


@needs_torchscript
def test_a_traced_function_does_not_save_zeros(weight, tmp_path):
    traced = torch.jit.trace(lambda x: x + weight, torch.zeros(6, 40))
    with pytest.raises(RuntimeError, match="dequantize"):
        traced.save(str(tmp_path / "function.pt"))


def test_an_exported_program_is_saved_and_loaded(model):
    x, file = torch.randn(2, 40), io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    torch.testing.assert_close(loaded(x), model(x))


def test_the_profiler_records_its_shape(weight):
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        weight.t()
        torch.ones(3).neg()
    shapes = {event.name: event.input_shapes for event in profile.events()}
    assert (shapes["aten::t"], shapes["aten::neg"]) == ([[6, 40]], [[3]])


HOLDERS = {
    "view": lambda w, x: w.T,
    "rows": lambda w, x: w[2:4],
    "graph": lambda w, x: x @ w.T,
    "saved weight": lambda w, x: x[0] * w,
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("target", ["cpu", torch.bfloat16, "meta"], ids=str)
def test_a_module_moves_while_its_weight_is_referred_to(model, hold, target):
    x, reference = torch.randn(2, 40, requires_grad=True), copy.deepcopy(model)
    weight = model[0].weight
    held, expected = hold(weight, x), hold(reference[0].weight.dequantize(), x)
    model.to(target), reference.to(target)
    gc.collect()
    assert model[0].weight is weight
    assert repr(weight) == repr(reference[0].weight)
    torch.testing.assert_close(held + 0, expected)
    if held.requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (held, expected)))
    del held
    gc.collect()
    assert weight.is_meta or torch.equal(weight, reference[0].weight)


def test_a_conversion_to_plain_values_does_not_quietly_unpack_a_module(model):
    with pytest.raises(RuntimeError, match="read-only"):
        model.to_empty(device="cpu")
    assert isinstance(model[0].weight, QuantizedTensor)


def test_strides_are_those_of_the_dequantized_values(wrapper, weight):
    for tensor, plain in (wrapper, weight.dequantize()), (wrapper.t(), weight.dequantize().t()):
        assert (tensor.stride(), tensor.stride(0)) == (plain.stride(), plain.stride(0))
        assert tensor.is_contiguous() == plain.is_contiguous()
        assert not tensor.is_contiguous(memory_format=torch.channels_last)


@torch.no_grad()
def test_new_tensors_are_plain_even_between_the_calls_that_fsdp2_makes(model):
    weight = model[0].weight
    chunks = weight.chunk(2)
    for new in weight.new_zeros(chunks[0].size()), weight.new_empty(weight.size(), device="cpu"):
        assert type(new) is torch.Tensor


def test_nbytes_is_the_packed_size(weight):
    assert weight.nbytes == sum(part.nbytes for part in weight.packed[2:]) < 6 * 40
    assert weight.numel() * weight.element_size() == weight.dequantize().nbytes


def test_pinning_acts_on_the_codes_and_scales(weight):
    class PinsByCopying(TorchDispatchMode):
        """There may be no accelerator to pin for."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if types:
                return NotImplemented
            if func is torch.ops.aten.is_pinned.default:
                return any(args[0] is it for it in pinned)
            if func is torch.ops.aten._pin_memory.default:
                pinned.append(args[0].clone())
                return pinned[-1]
            return func(*args, **kwargs or {})

    pinned = []
    with PinsByCopying():
        result = weight.pin_memory()
        assert (weight.is_pinned(), result.is_pinned()) == (False, True)
    assert isinstance(result, QuantizedTensor)
    assert packed_bytes(result) == packed_bytes(weight)
