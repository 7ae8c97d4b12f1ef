"""Each private name of torch's still exists, and still means what the package takes it to."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule

from fewbits.rng_tracker import _internals, initialize_model_parallel


def test_the_running_backward_pass_and_node_are_known():
    seen, x, number = [], torch.ones(1, requires_grad=True), _internals.next_node_number()
    y = x * 2
    y.grad_fn.register_prehook(
        lambda _: seen.append((_internals.backward_pass(), _internals.running_node_number()))
    )
    y.backward()
    assert seen[0][0] is not None
    assert seen[0][1] == number
    assert (_internals.backward_pass(), _internals.running_node_number()) == (None, -1)


def test_views_share_a_storage_and_a_version_counter():
    base = torch.zeros(4)
    view = base[1:].add_(1)
    assert (_internals.is_view(base), _internals.is_view(view)) == (False, True)
    assert _internals.storage_id(view) == _internals.storage_id(base)
    assert _internals.in_place_writes(base) == 1
    assert _internals.device_of(view) == base.device


def test_wrappers_and_dropout_classes_are_recognised():
    for wrapper in torch.compile(nn.Identity()), checkpoint_wrapper(nn.Identity()):
        assert {name for name, _ in wrapper.named_children()} < _internals.WRAPPED_MODULES
    assert _internals.is_fsdp_module(FSDPModule)
    assert issubclass(nn.Dropout2d, _internals.DropoutBase)
    assert any(hasattr(nn.MultiheadAttention, name) for name in _internals.RESET_METHODS)


def test_trunc_normal_goes_through_the_patched_function():
    with _internals.truncated_normal.replaced_by(lambda t, *_, **__: t.fill_(7)):
        assert nn.init.trunc_normal_(torch.empty(1)).item() == 7


def test_the_world_has_a_store_and_takes_a_timeout():
    initialize_model_parallel(distributed_timeout_minutes=1)
    _internals.default_store().set("name", "value")
    assert _internals.default_store().get("name") == b"value"
