"""Each private name of torch's still exists, and still means what the package takes it to."""

import inspect

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import Shard

from fewbits.scaling_meta import _internals, fp8_allreduce_hook


def test_a_callback_runs_when_the_backward_pass_ends():
    events, x = [], torch.ones(1, requires_grad=True)
    (y := x * 2).register_hook(
        lambda _: _internals.call_after_backward(lambda: events.append("end"))
    )
    x.register_hook(lambda _: events.append(_internals.is_in_backward()))
    y.backward()
    assert events == [True, "end"]
    assert not _internals.is_in_backward()


def test_ddp_shows_its_hooks_and_itself_and_ignores_the_listed_buffers(world):
    layer, active = nn.BatchNorm1d(2), []
    setattr(layer, _internals.DDP_IGNORES, ["running_mean"])
    layer.register_forward_hook(lambda *_: active.append(_internals.active_ddp_module()))
    ddp = nn.parallel.DistributedDataParallel(layer)
    assert not _internals.has_comm_hook(ddp)
    ddp.register_comm_hook(None, fp8_allreduce_hook)
    ddp(torch.ones(2, 2))
    assert _internals.has_comm_hook(ddp)
    assert active == [ddp]
    assert ddp.parameters_to_ignore == {"running_mean"}


def test_groups_and_shards_are_found(world):
    assert _internals.process_group_named(world.group_name) is world
    mesh = init_device_mesh("cpu", (1,))
    assert tuple(_internals.shard_offsets(torch.Size([4, 2]), mesh, [Shard(0)])) == (0, 0)


def test_fsdp2_reads_the_property_that_carries_the_all_gather_hooks():
    assert isinstance(FSDPParam._sharded_local_tensor, property)
    assert "_sharded_local_tensor" in inspect.getsource(FSDPParam._init_extensions)


@pytest.mark.filterwarnings("error")
def test_a_scheduler_sees_the_steps_of_an_optimizer_whose_class_changed():
    class Other(torch.optim.Optimizer):
        def step(self):
            return "other"

    optimizer = torch.optim.Adam([nn.Parameter(torch.ones(1))], fused=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert optimizer._step_supports_amp_scaling
    _internals.change_optimizer_class(optimizer, Other)
    assert optimizer.step() == "other"
    scheduler.step()
    assert not hasattr(optimizer, "_step_supports_amp_scaling")
