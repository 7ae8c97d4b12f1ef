"""Fails when a private name of torch moves. FSDP's names are tested with FSDP itself."""

import importlib

import torch
from torch import nn

from fewbits.dtype_guard import _internals as internals


def test_a_module_keeps_its_contents_where_we_look():
    norm = nn.BatchNorm1d(2)
    assert internals.parameters_of(norm)["weight"] is norm.weight
    assert internals.buffers_of(norm)["running_var"] is norm.running_var
    assert internals.children_of(nn.Sequential(norm))["0"] is norm
    assert internals.is_built(norm)
    assert not internals.is_built(nn.Module.__new__(nn.Module))


def test_casts_and_loads_go_where_we_intercept_them():
    module, calls = nn.Module(), []
    vars(module)[internals.APPLY] = lambda _: calls.append("cast")
    for table in internals.LOAD_HOOKS:
        getattr(module, table)["key"] = lambda *_, table=table: calls.append(table)
    module.half()
    module.load_state_dict({})
    assert calls == ["cast", *internals.LOAD_HOOKS]


def test_forward_hooks_are_called_from_the_tables_that_we_fill():
    module, calls = nn.Identity(), []
    for hooks, with_kwargs in internals.FORWARD_PRE_HOOKS, internals.FORWARD_HOOKS:
        getattr(module, hooks)[internals.HOOK_KEY] = lambda _, *rest: calls.append(rest)
        getattr(module, with_kwargs)[internals.HOOK_KEY] = True
    module(input=1)
    assert calls == [((), {"input": 1}), ((), {"input": 1}, 1)]


def test_the_attributes_that_make_parameters_and_buffers():
    class Subclass(torch.Tensor):
        pass

    parameter = nn.Parameter(internals.leaf_of_class(Subclass, torch.ones(1)))
    assert list(vars(parameter)) == [internals.IS_PARAM]
    assert {*vars(parameter), *vars(nn.Buffer(torch.ones(1)))} == set(internals.ROLE_ATTRIBUTES)


def test_aliases_and_writes_are_counted():
    tensor = torch.ones(2)
    assert not internals.is_storage_shared(tensor)
    alias = tensor.detach().add_(1)
    assert internals.is_storage_shared(alias)
    assert internals.version_of(tensor) == 1


def test_the_compilers_aliasing_check_has_not_moved():
    assert importlib.util.find_spec(internals.ALIAS_CHECK_MODULE)
