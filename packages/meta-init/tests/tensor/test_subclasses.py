import copy

import pytest
import torch
from eager_comparison import differences, eager_and_deferred
from support import Built, deferred, eager
from torch import nn

from fewbits.meta_init import materialize_module


class Inherited(nn.Parameter):
    pass


class ThroughParameter(nn.Parameter):
    def __new__(cls, data, requires_grad=True):
        return super().__new__(cls, data, requires_grad)

    def __init__(self, data, requires_grad=True):
        self.initialised = getattr(self, "initialised", 0) + 1


class ThroughMakeSubclass(nn.Parameter):
    def __new__(cls, data, requires_grad=True):
        self = torch.Tensor._make_subclass(cls, data, requires_grad)
        self.metadata = {"shape": data.shape}
        return self


class Contagious(torch.Tensor):
    """Results of arithmetic keep the class, as is torch's default."""

    def new_empty(self, *args, **kwargs):  # deepcopy needs it
        return super().new_empty(*args, **kwargs).as_subclass(type(self))


class Doubling(Contagious):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result.mul_(2) if func is torch.sin else result


class Slotted(nn.Parameter):
    __slots__ = ("role",)


MAKERS = {
    "inherited": Inherited,
    "through-Parameter": ThroughParameter,
    "through-_make_subclass": ThroughMakeSubclass,
    "Parameter-of-Parameter": lambda t: nn.Parameter(nn.Parameter(t)),
    "called": Contagious,
    "sized": lambda t: Contagious(2, 3).zero_(),
    "as_subclass": lambda t: t.as_subclass(Contagious),
    "unbound-as_subclass": lambda t: torch.Tensor.as_subclass(t, Contagious),
    "Parameter-of-subclass": lambda t: nn.Parameter(Contagious(t)),
    "arithmetic": lambda t: nn.Parameter(t).detach() + Contagious(t) * 2,
    "own-functions": lambda t: torch.sin(Doubling(t)),
}


@pytest.mark.parametrize(
    "then", [lambda m: m, copy.deepcopy, nn.Module.double], ids=["", "copy", "cast"]
)
@pytest.mark.parametrize("name", MAKERS)
def test_a_subclass_survives(name, then):
    def constructor(self):
        value = MAKERS[name](torch.rand(4))
        register = (
            self.register_parameter if isinstance(value, nn.Parameter) else self.register_buffer
        )
        register("value", value)

    expected, model = eager_and_deferred(lambda: Built(constructor))
    assert isinstance(model.value, type(expected.value))
    assert model.value.device.type == "meta"
    expected, model = then(expected), materialize_module(then(model))
    assert differences(expected, model) == []
    assert vars(model.value) == vars(expected.value)


def test_a_parameter_subclass_can_be_made_after_the_context():
    model = deferred(nn.Linear, 3, 3)
    model.weight = ThroughParameter(model.weight)
    assert type(materialize_module(model).weight) is ThroughParameter
    assert torch.equal(model.weight, eager(nn.Linear, 3, 3).weight)


def test_a_subclasses_own_methods_work_after_the_context():
    class Cloning(nn.Parameter):
        def twin(self):
            return torch.Tensor._make_subclass(Cloning, self.data * 2)

    model = deferred(Built, lambda self: setattr(self, "weight", Cloning(torch.ones(2))))
    model.twin = model.weight.twin()
    assert type(materialize_module(model).twin) is Cloning
    assert model.twin.tolist() == [2, 2]


def test_slots_survive():
    def constructor(self):
        self.weight = torch.Tensor._make_subclass(Slotted, torch.rand(3), True)
        self.weight.role = "gate"

    model = materialize_module(deferred(Built, constructor))
    assert (type(model.weight), model.weight.role) == (Slotted, "gate")
    assert torch.equal(model.weight, eager(Built, constructor).weight)
    with pytest.raises(TypeError, match="Slotted has __slots__"):
        deferred(lambda: Slotted(torch.rand(3)))


def test_a_subclass_whose_own_setter_takes_real_data():
    class OwnSetter(nn.Parameter):
        data = torch._C.TensorBase.data

    model = deferred(Built, lambda self: setattr(self, "weight", OwnSetter(torch.rand(3))))
    model.weight.data = torch.ones(2)
    assert type(materialize_module(model).weight) is OwnSetter
    assert model.weight.tolist() == [1, 1]


def test_a_real_parameter_that_was_given_deferred_data_can_be_materialized():
    model = nn.Linear(3, 3)
    model.weight.data = deferred(nn.Linear, 3, 3).weight.data
    assert torch.equal(materialize_module(model).weight, eager(nn.Linear, 3, 3).weight)
