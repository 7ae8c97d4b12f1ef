"""Lightning's interface, and what the context must leave alone."""

import copy
import importlib
import io
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from eager_comparison import differences
from support import Built, deferred, eager, mlp
from torch import nn

import fewbits.meta_init
from fewbits.meta_init import init_meta_context, is_on_meta_device, materialize_module


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = mlp()

    @property
    def device(self):
        return self.layer[0].weight.device


def test_the_public_names():
    names = ["init_meta_context", "is_on_meta_device", "materialize_module"]
    assert fewbits.meta_init.__all__ == names


def test_a_module_keeps_its_class_and_reports_meta_inside_and_after_the_context():
    def looks_meta(model):
        on_meta = all(p.device.type == "meta" and p.is_meta for p in model.parameters())
        return on_meta and model.device.type == "meta" and is_on_meta_device(model)

    with init_meta_context():
        model = Own()
        assert type(model) is Own
        assert type(model.layer[0]) is nn.Linear
        assert isinstance(model.layer[0].weight, nn.Parameter)
        assert model.layer[0].weight.device == torch.device("meta")
        assert looks_meta(model)
    assert looks_meta(model)
    assert "device='meta'" in repr(model.layer[0].weight)


def test_a_context_opened_in_a_modules_method_still_shows_meta_to_that_method():
    def constructor(self):
        with init_meta_context():
            self.seen = nn.Linear(2, 2).weight.device.type

    assert Built(constructor).seen == "meta"


def test_a_constructor_sees_the_eager_device():
    def constructor(self):
        weight = nn.Linear(2, 2).weight
        self.seen = weight.device, weight.is_meta, weight.is_cpu

    assert deferred(Built, constructor).seen == eager(Built, constructor).seen


def test_is_on_meta_device():
    assert not is_on_meta_device(nn.Module())
    assert not is_on_meta_device(deferred(nn.ReLU))
    assert not is_on_meta_device(mlp())
    assert is_on_meta_device(nn.Linear(2, 2, device="meta"))
    assert is_on_meta_device(deferred(nn.BatchNorm1d, 2, affine=False))
    partly_real = deferred(mlp)
    materialize_module(partly_real[0])
    assert is_on_meta_device(partly_real)
    assert not is_on_meta_device(partly_real[0])


def test_materialize_works_in_place_inside_the_context():
    with init_meta_context():
        model = Own()
        weight = model.layer[0].weight
        assert materialize_module(model) is model
        assert model.layer[0].weight is weight
        assert weight.device.type == "cpu"
        assert not is_on_meta_device(model)
        later = Own()
        assert is_on_meta_device(later)
        model.double()
    first, second = eager(lambda: (Own(), Own()))
    assert differences(first.double(), model) == []
    assert differences(second, materialize_module(later)) == []


def test_materialize_does_nothing_to_a_real_module():
    model = eager(Own)
    pointers = [p.data_ptr() for p in model.parameters()]
    assert materialize_module(model, transform=lambda name, t: t * 2) is model
    assert pointers == [p.data_ptr() for p in model.parameters()]
    assert differences(eager(Own), model) == []


def test_the_context_can_be_nested_and_entered_again():
    context = init_meta_context()
    with context:
        with context, init_meta_context():
            first = mlp()
        second = mlp()
    third = mlp()
    with context:
        fourth = mlp()
    models = nn.ModuleList([first, second, third, fourth])
    assert [is_on_meta_device(model) for model in models] == [True, True, False, True]
    expected = eager(lambda: nn.ModuleList(mlp() for _ in range(4)))
    assert differences(expected, materialize_module(models)) == []


def test_the_context_is_a_decorator():
    model = init_meta_context()(mlp)()
    assert is_on_meta_device(model)
    assert differences(eager(mlp), materialize_module(model)) == []


def test_an_exception_leaves_torch_and_the_generator_as_an_eager_build_would(any_size):
    def fail(self):
        mlp()
        raise KeyError("broken")

    before = dict(vars(torch.Tensor))
    with pytest.raises(KeyError, match="broken"):
        deferred(Built, fail)
    after = mlp()
    assert dict(vars(torch.Tensor)) == before
    assert differences(eager(lambda: (mlp(), mlp()))[1], after) == []


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_another_thread_builds_ordinary_models_meanwhile(any_size):
    class Tagged(nn.Parameter):
        pass

    with init_meta_context():
        before = mlp()
        other, tagged = in_thread(lambda: (mlp(), Tagged(torch.ones(2))))
        after = mlp()
        seeded = in_thread(lambda: eager(mlp))
    assert type(tagged) is Tagged
    assert differences(eager(mlp), seeded) == []
    assert differences(eager(mlp), materialize_module(before)) == []
    assert not is_on_meta_device(other)
    weights = [model[0].weight for model in (before, other, materialize_module(after))]
    assert len({weight[0, 0].item() for weight in weights}) == 3


def test_another_thread_can_materialize():
    model = deferred(mlp)
    assert differences(eager(mlp), in_thread(lambda: materialize_module(model))) == []


@pytest.mark.parametrize(
    "use",
    [
        pickle.dumps,
        lambda model: torch.save(model.state_dict(), io.BytesIO()),
        lambda model: model[0].weight.data_ptr(),
        lambda model: model.share_memory(),
    ],
)
def test_what_needs_memory_says_to_materialize(use):
    with pytest.raises(RuntimeError, match="Call materialize_module"):
        use(deferred(mlp))


def test_a_deferred_model_can_be_copied():
    model = deferred(mlp)
    twin = copy.deepcopy(model)
    assert is_on_meta_device(twin)
    with torch.no_grad():
        materialize_module(model)[0].weight.zero_()
    assert differences(eager(mlp), materialize_module(twin)) == []


def test_a_model_that_was_never_materialized_still_computes_the_right_output():
    x = torch.randn(2, 20)
    assert torch.equal(deferred(mlp)(x), eager(mlp)(x))


def test_a_constant_of_a_module_that_is_first_imported_inside_is_real(tmp_path, monkeypatch):
    source = "import torch; MEAN = torch.tensor([1.0]) + torch.rand(1); NET = torch.nn.Linear(2, 2)"
    (tmp_path / "lazily_imported.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    imported = deferred(importlib.import_module, "lazily_imported")
    assert type(imported.MEAN) is torch.Tensor
    assert 1 + eager(torch.rand, 1) == imported.MEAN
    assert is_on_meta_device(imported.NET)


def test_the_compiler_can_be_first_imported_inside():
    program = """
import torch
from fewbits.meta_init import init_meta_context
with init_meta_context():
    import torch._dynamo
function = lambda x: torch.Tensor._make_subclass(torch.Tensor, x).data + 1
can_trace = torch.__version__ >= "2.13"  # 2.7 never traces _make_subclass
print(torch.compile(function, backend="eager", fullgraph=can_trace)(torch.ones(1)).item())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "2.0\n", result.stderr


def test_the_compiler_can_be_first_imported_by_a_meta_kernel():
    program = """
import torch
from fewbits.meta_init import init_meta_context, materialize_module
with init_meta_context():
    model = torch.nn.utils.weight_norm(torch.nn.Linear(8, 8))
print(torch.optim.SGD(materialize_module(model).parameters(), lr=0.5).defaults["lr"])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "0.5\n", result.stderr


def test_importing_patches_nothing_and_a_build_needs_no_numpy():
    program = """
import sys
sys.modules["numpy"] = None
import torch
before = dict(vars(torch.Tensor)), dict(vars(torch.nn.Module))
from fewbits.meta_init import init_meta_context, materialize_module
assert before == (dict(vars(torch.Tensor)), dict(vars(torch.nn.Module)))
with init_meta_context():
    model = torch.nn.Sequential(torch.nn.Linear(10**6, 10**6), torch.nn.Linear(2, 2))
    model[0].weight.data.mul_(0.5)
    model[1].inv_freq = 1 / 1e4 ** (torch.arange(0, 128, 2).float() / 128)
assert "torch._dynamo" not in sys.modules, "importing it takes seconds"
print(materialize_module(model[1]).weight.device)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "cpu\n", result.stderr


def test_tensor_is_patched_only_until_the_last_context_closes():
    patched = {"__new__", "_make_subclass", "as_subclass", "data"}
    with init_meta_context():
        assert patched <= set(vars(torch.Tensor))
    assert not patched & set(vars(torch.Tensor))
