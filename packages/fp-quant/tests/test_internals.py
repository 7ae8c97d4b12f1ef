"""torch's private names still mean what the package takes them to mean."""

import ast
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.flop_counter import FlopCounterMode

from fewbits.fp_quant import _internals

PACKAGE = Path(_internals.__file__).parent


def test_a_modules_tables_and_hooks():
    child, module = nn.Identity(), nn.Linear(2, 2, bias=False)
    module.first = module.second = child
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert _internals.own_parameters(module) is vars(module)[_internals.PARAMETERS]
    assert _internals.own_children(module) is vars(module)[_internals.CHILDREN]
    assert _internals.own_children(module) == {"first": child, "second": child}
    assert list(_internals.own_tensors(module)) == ["weight", "bias", "scratch"]
    assert _internals.is_persistent(module, "weight")
    assert not _internals.is_persistent(module, "scratch")
    module.register_forward_hook(print)
    module.register_forward_pre_hook(repr)
    module.register_load_state_dict_pre_hook(len)
    assert list(vars(module)[_internals.FORWARD_HOOKS].values()) == [print]
    assert list(vars(module)[_internals.FORWARD_PRE_HOOKS].values()) == [repr]
    assert [it.hook for it in _internals.load_state_dict_pre_hooks(module).values()] == [len]


def test_an_attribute_makes_a_parameter():
    tensor = torch.ones(1)
    setattr(tensor, _internals.IS_PARAMETER, True)
    assert isinstance(tensor, nn.Parameter)


def test_a_compiled_call_replaces_the_modules_own():
    module = nn.Identity()
    vars(module)[_internals.COMPILED_CALL] = lambda x: "compiled"
    assert (module(1), _internals.call_uncompiled(module, 1)) == ("compiled", 1)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_global_hooks_are_seen(kind):
    with getattr(nn.modules.module, f"register_module_{kind}")(print):
        assert _internals.has_global_forward_hooks()
    assert not _internals.has_global_forward_hooks()


def test_modes_and_transforms_are_seen():
    for context in FlopCounterMode(display=False), forward_ad.dual_level():
        with context:
            assert _internals.are_ops_intercepted()
    assert torch.vmap(lambda x: x * _internals.are_ops_intercepted())(torch.ones(1)) == 1
    with torch.device("cpu"):
        assert not _internals.are_ops_intercepted()
    with torch.autocast("cpu"):
        assert _internals.is_any_autocast_enabled()
    assert not _internals.is_any_autocast_enabled()
    assert not _internals.is_jit_tracing()


def test_storages_are_told_apart_without_memory():
    first, second = torch.empty(2, device="meta"), torch.empty(2, device="meta")
    assert _internals.storage_id(first[1:]) == _internals.storage_id(first)
    assert _internals.storage_id(second) != _internals.storage_id(first)


def test_an_ops_schema_names_what_it_writes():
    aten, written = torch.ops.aten, _internals.written_arguments
    assert written(aten.add.Tensor, ("x", "y"), {}) == []
    assert written(aten.add.out, ("x", "y"), {"out": "z"}) == ["z"]
    assert written(aten._foreach_add_.Scalar, (["x", "y"], 1), {}) == ["x", "y"]
    assert written(torch.ops.c10d.broadcast_.default, (["x"],), {}) == ["x"]


def test_fsdp2_marks_its_modules_and_holds_local_shards():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        layer = nn.Linear(2, 2)
        assert not _internals.is_managed_by_fsdp(layer)
        fully_shard(layer, mesh=init_device_mesh("cpu", (1,)))
        assert _internals.is_managed_by_fsdp(layer)
        assert type(_internals.shard_or_self(layer.weight)) is torch.Tensor
    finally:
        dist.destroy_process_group()


def test_one_module_reads_the_call_stack():
    readers = {
        path.name
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and node.attr in ("_getframe", "currentframe")
    }
    assert readers == {"call_stack.py"}


def test_one_module_imports_torchs_private_modules():
    importers = {
        path.name
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch")
        if any("._" in f"{node.module}.{alias.name}" for alias in node.names)
    }
    assert importers == {"_internals.py"}


def test_bf16_matmuls_need_instructions_beyond_avx2():
    has_them = _internals.has_bf16_matmuls(torch.device("cpu"))
    assert has_them is False or torch.backends.cpu.get_cpu_capability() == "AVX512"
