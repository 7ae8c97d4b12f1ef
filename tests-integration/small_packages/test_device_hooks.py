"""Models under accelerate's and diffusers' hooks, which keep each module's bound forward."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from fewbits.dtype_guard import audit, guard
from fewbits.meta_init import init_meta_context, materialize_module
from fewbits.rng_tracker import dropout_step, key_dropout
from fewbits.scaling_meta import convert, report, revert

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("error:convert", "error:key_dropout")
X, CPU = torch.linspace(-2, 2, 128).view(4, 32), torch.device("cpu")


def build():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Dropout()) for _ in range(2))
    return nn.Sequential(*blocks).eval()


def hook_every_module(model, _=None):
    for module in model.modules():
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.AlignDevicesHook(CPU))


def hook_and_unhook(model, _):
    hook_every_module(model)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)


def offload_groups(model, folder, *, to_disk=False, **options):
    hooks = pytest.importorskip("diffusers.hooks")
    path = str(folder) if to_disk else None
    hooks.apply_group_offloading(model, CPU, CPU, offload_to_disk_path=path, **options)


HOOKS = {
    "cpu_offload": lambda m, _: accelerate.cpu_offload(m, CPU),
    "cpu_offload of buffers": lambda m, _: accelerate.cpu_offload(m, CPU, offload_buffers=True),
    "disk_offload": lambda m, folder: accelerate.disk_offload(m, folder, CPU),
    "dispatch_model": lambda m, folder: accelerate.dispatch_model(
        m, {"0": "cpu", "1": "disk"}, main_device="cpu", offload_dir=folder
    ),
    "every module": hook_every_module,
    "removed": hook_and_unhook,
    "leaves": partial(offload_groups, offload_type="leaf_level"),
    "leaves on disk": partial(offload_groups, offload_type="leaf_level", to_disk=True),
    "blocks": partial(offload_groups, offload_type="block_level", num_blocks_per_group=1),
}
each_hook = pytest.mark.parametrize("hook", HOOKS.values(), ids=HOOKS)
each_order = pytest.mark.parametrize("hook_first", [True, False])


def changed_and_hooked(change, hook, hook_first, folder):
    model = build()
    for step in (hook, change) if hook_first else (change, hook):
        step(model, folder) if step is hook else step(model)
    return model


@each_hook
@each_order
@pytest.mark.parametrize("recipe", ["current", "delayed"])
def test_fp8_runs_bitwise_under_hooks_until_it_is_reverted(hook, hook_first, recipe, tmp_path):
    model = changed_and_hooked(partial(convert, recipe=recipe), hook, hook_first, tmp_path)
    control, plain = convert(build(), recipe), build()(X)
    assert list(report(model).recipes) == ["0.0", "1.0"]
    for training in False, True, True:
        for each in model, control:
            each[0][0].train(training), each[1][0].train(training)
        assert torch.equal(model(X), control(X))
    assert not torch.equal(control(X), plain)
    assert torch.equal(revert(model)(X), plain)


def test_a_state_dict_does_not_spoil_scales_that_are_on_the_disk(tmp_path):
    model, control = (convert(build(), "delayed") for _ in range(2))
    HOOKS["leaves on disk"](model, tmp_path)
    for each in model, control:
        each[0][0].train(), each[1][0].train()
    for buffer in model.buffers():  # diffusers leaves them uninitialized
        buffer.data = torch.full_like(buffer, 7)
    for _ in range(2):
        model.state_dict()
        assert torch.equal(model(X), control(X))


def test_a_converted_layer_stays_so_when_it_is_copied_or_its_hook_is_removed():
    model, expected = build(), convert(build())(X)
    hook_every_module(model)
    twin = copy.deepcopy(convert(model))
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert torch.equal(model(X), expected)
    assert torch.equal(revert(model)(X), build()(X))
    assert torch.equal(twin(X), expected)


def test_a_forward_of_the_users_own_is_left_out_under_a_hook_too():
    model = build()
    model[0][0].forward = model[0][2].forward = lambda x: x
    hook_every_module(model)
    with pytest.warns(UserWarning, match="forward of its own"):
        assert list(report(convert(model)).recipes) == ["1.0"]
    with pytest.warns(UserWarning, match="forward of its own"):
        assert list(key_dropout(model, 0)) == ["0.2"]


def test_scales_that_an_offloading_hook_would_not_find_are_refused():
    model = build()
    model[1][0].register_buffer("mask", torch.ones(1))
    accelerate.cpu_offload(model, CPU, offload_buffers=True)
    with pytest.raises(ValueError, match="Convert before offloading"):
        convert(model, "delayed")
    assert torch.equal(model(X), build()(X))


@each_hook
@each_order
def test_dropout_is_keyed_under_hooks(hook, hook_first, tmp_path):
    change = partial(key_dropout, seed=1)
    model, control = changed_and_hooked(change, hook, hook_first, tmp_path), build()
    change(control)
    outputs = []
    for each in model, control:
        with dropout_step(0, range(4)):
            outputs.append(each.train()(X))
    assert torch.equal(*outputs)


@each_hook
@each_order
def test_guards_hold_under_hooks(hook, hook_first, tmp_path):
    model = changed_and_hooked(lambda m: guard(m, "1.1"), hook, hook_first, tmp_path)
    assert torch.equal(model(X), build()(X))
    nn.Module.bfloat16(model)
    assert (model[0][1].weight.dtype, model[1][1].weight.dtype) == (torch.bfloat16, torch.float32)
    assert not [found for found in audit(model) if found.name.startswith("1.1")]


def test_data_that_was_assigned_to_the_scales_is_kept():
    model, trained = convert(build(), "delayed").train(), convert(build(), "delayed").train()
    trained(X).square().sum().backward()
    for buffer, value in zip(model.buffers(), trained.buffers(), strict=True):
        buffer.data = value.clone()
    model(X)
    assert all(map(torch.equal, model.buffers(), trained.buffers()))


@pytest.mark.parametrize("name", ["cpu_offload", "disk_offload", "leaves", "blocks"])
def test_a_deferred_model_is_materialized_under_hooks(name, tmp_path):
    with init_meta_context():
        model = build()
    HOOKS[name](model, tmp_path)
    assert torch.equal(materialize_module(model)(X), build()(X))


@pytest.mark.parametrize("name", ["dispatch_model", "leaves on disk"])
def test_hooks_that_need_a_deferred_models_memory_name_the_way_out(name, tmp_path):
    with init_meta_context():
        model = build()
    with pytest.raises(RuntimeError, match="materialize_module"):
        HOOKS[name](model, tmp_path)
