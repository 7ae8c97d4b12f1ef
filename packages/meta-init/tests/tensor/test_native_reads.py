"""Each route to a deferred tensor's memory gives its values, or an error that names the way out."""

import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.multiprocessing
from support import deferred, eager, mlp
from torch import nn

from fewbits.meta_init import init_meta_context, is_on_meta_device, materialize_module

X = torch.linspace(-1, 1, 40).view(2, 20)
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def weight(model):
    return model[0].weight.detach()


def assigned(target, source):
    target.data = source
    return target


READS = {
    "dlpack": lambda m: torch.from_dlpack(weight(m)),
    "numpy": lambda m: torch.tensor(weight(m).numpy()),
    "data of a tensor": lambda m: assigned(torch.ones(1), m[0].weight),
    "data of a parameter": lambda m: assigned(nn.Parameter(torch.ones(1)), weight(m).T),
    "data from a tensor": lambda m: assigned(m[0].weight, X.clone()),
    "set_": lambda m: torch.ones(1).set_(weight(m)),
    "set_ with an offset": lambda m: torch.ones(1).set_(weight(m), 3, (4, 4), (4, 1)),
    "set_ of itself": lambda m: weight(m).set_(m[1].weight.detach(), 3, (4, 4), (4, 1)),
}
REFUSED = {
    "data_ptr": lambda m: weight(m).data_ptr(),
    "const_data_ptr": lambda m: getattr(weight(m), "const_data_ptr", weight(m).data_ptr)(),
    "storage": lambda m: weight(m).untyped_storage(),
    "share_memory": lambda m: m.share_memory(),
    "multiprocessing": lambda m: pickle.loads(ForkingPickler.dumps(weight(m))),
    "safetensors": lambda m: safetensors.torch.save(m.state_dict()),
    "export": lambda m: torch.export.export(m, (X,)),
}
SCRIPTS = {
    "script": lambda m: torch.jit.script(m),
    "trace": lambda m: torch.jit.trace(m, X),
    "freeze": lambda m: torch.jit.freeze(torch.jit.script(m.eval())),
    "function": lambda m: torch.jit.trace(lambda x: m.requires_grad_(False)(x), X),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_route_gives_the_eager_values(read):
    assert read(deferred(mlp)).tolist() == read(eager(mlp)).tolist()


@pytest.mark.parametrize("read", REFUSED.values(), ids=REFUSED)
def test_a_route_that_needs_an_address_names_the_way_out(read):
    with pytest.raises(Exception, match="materialize_module"):
        read(deferred(mlp))


def test_to_dlpack_hands_out_no_null_pointer():
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(weight(deferred(mlp)))


def test_a_real_tensor_shares_the_data_that_it_was_given():
    model, expected = deferred(mlp), eager(mlp)
    for each in model, expected:
        plain = assigned(torch.ones(1), each[0].weight).mul_(2)
        materialize_module(each)
        plain.add_(1)
    assert type(model[0].weight) is nn.Parameter
    assert torch.equal(model(X), expected(X))


@needs_torchscript
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_torchscript_runs_and_is_saved_only_once_materialized(script, tmp_path):
    model, expected, path = deferred(mlp), eager(mlp)(X), str(tmp_path / "model.pt")
    scripted = script(model)
    assert torch.equal(scripted(X), expected)
    with pytest.raises(RuntimeError, match="materialize_module"):
        scripted.save(path)
    with pytest.raises(RuntimeError, match="materialize_module"):
        torch.jit.save(scripted, io.BytesIO())
    del scripted
    torch.jit.save(script(materialize_module(model)), path)
    assert torch.equal(torch.jit.load(path)(X), expected)


@pytest.mark.skipif(
    not hasattr(torch.jit, "save_jit_module_to_flatbuffer"), reason="this torch has no flatbuffers"
)
@pytest.mark.parametrize("script", ["script", "trace", "freeze"])
def test_a_flatbuffer_is_written_only_once_materialized(script, tmp_path):
    model, path = deferred(mlp), tmp_path / "model.ff"
    scripted = SCRIPTS[script](model)
    for write in (
        lambda: torch.jit.save_jit_module_to_flatbuffer(scripted, str(path)),
        lambda: torch.jit.save_jit_module_to_flatbuffer(scripted, io.BytesIO()),
        lambda: scripted._save_for_lite_interpreter(str(path), _use_flatbuffer=True),
        lambda: scripted._save_to_buffer_for_lite_interpreter(_use_flatbuffer=True),
    ):
        with pytest.raises(RuntimeError, match="materialize_module"):
            write()
    assert not path.exists()
    scripted = SCRIPTS[script](materialize_module(model))
    torch.jit.save_jit_module_to_flatbuffer(scripted, str(path))
    assert torch.equal(torch.jit.jit_module_from_flatbuffer(str(path))(X), eager(mlp)(X))


@needs_torchscript
@pytest.mark.parametrize("call", ["save(path)", "save_to_buffer()"])
def test_a_traced_function_is_not_saved_by_code_without_a_source_file(call, tmp_path):
    names = {"traced": SCRIPTS["function"](deferred(mlp)), "path": str(tmp_path / "model.pt")}
    with pytest.raises(RuntimeError, match="materialize_module"):
        exec(f"traced.{call}", names)


@pytest.mark.skipif(not dist.is_available(), reason="this torch has no distributed package")
def test_collectives_read_the_eager_values():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        gathered = [torch.empty(20, 20)]
        dist.all_gather(gathered, weight(deferred(mlp)))
    finally:
        dist.destroy_process_group()
    assert torch.equal(gathered[0], weight(eager(mlp)))


def test_threads_may_share_one_context_object_and_leave_in_any_order():
    context, first_is_in, second_is_in = init_meta_context(), threading.Event(), threading.Event()

    def build():
        with context:
            first_is_in.set()
            second_is_in.wait(60)
        return mlp()

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(build)
        assert first_is_in.wait(60)
        with context:
            second_is_in.set()
            assert not is_on_meta_device(first.result())
            assert is_on_meta_device(mlp())
    assert not is_on_meta_device(mlp())
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
