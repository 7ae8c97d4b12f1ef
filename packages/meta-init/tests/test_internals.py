"""Fails when a private name of torch moves. Most would already fail the import."""

import importlib.util
import sys

import pytest
import torch
from torch import nn

from fewbits.meta_init import _internals as internals


def test_a_module_keeps_its_contents_where_we_look():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    assert internals.parameters_of(norm)["weight"] is norm.weight
    assert internals.buffers_of(norm)["cache"] is norm.cache
    assert internals.non_persistent_buffers_of(norm) == {"cache"}
    assert set(internals.MODULE_REGISTRIES) <= set(vars(norm))


def test_a_tensor_keeps_its_base_hooks_and_role_where_we_look():
    class Subclass(torch.Tensor):
        pass

    parameter = nn.Parameter(torch.ones(2).as_subclass(Subclass))
    assert list(vars(parameter)) == [internals.IS_PARAM]
    leaf = torch.ones(2, requires_grad=True)
    leaf.register_hook(print)
    leaf.register_post_accumulate_grad_hook(print)
    assert [len(getattr(leaf, name)) for name in internals.TENSOR_HOOKS] == [1, 1]
    assert internals.view_base_of(leaf[0]) is leaf


def test_generators_have_distinct_ids():
    assert len({*map(internals.generator_id, [torch.Generator(), torch.default_generator])}) == 2


def test_an_op_tells_its_schema_and_kernels():
    op, key = torch.ops.aten.square.default, "CompositeImplicitAutograd"
    assert internals.schema_of(op).name == "aten::square"
    assert internals.has_kernel(op, key)
    assert not internals.has_kernel(op, "CPU")
    assert internals.call_kernel(op, key, torch.tensor(3)) == 9


def test_bare_kernels_bypass_modes_and_autograd():
    class Failing(internals.DispatchMode):
        def __torch_dispatch__(self, *args, **kwargs):
            raise LookupError

    leaf = torch.ones(1, requires_grad=True)
    with Failing():
        with internals.BareKernels():
            assert not (leaf + 1).requires_grad
        with pytest.raises(LookupError):
            leaf + 1


def test_the_modules_and_functions_that_we_know_by_name_exist():
    assert all(map(importlib.util.find_spec, internals.METHOD_TABLE_MODULES))
    assert hasattr(sys.modules["importlib._bootstrap"], internals.IMPORTLIB_FRAME)
    if hasattr(torch.jit, "save_jit_module_to_flatbuffer"):
        assert all(hasattr(owner, name) for owner, name in internals.FLATBUFFER_WRITERS)
