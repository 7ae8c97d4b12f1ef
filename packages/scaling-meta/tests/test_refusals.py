"""Bad arguments and unsupported inputs get errors that say what is wrong."""

import sys

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate

from fewbits.scaling_meta import (
    AdamW,
    Float8Linear,
    FP4Recipe,
    HealthMonitor,
    ModelState,
    ScalingModule,
    ScalingTensor,
    convert,
    fp8_allreduce_hook,
    initialize,
    revert,
)


def holding(**attributes):
    module = nn.Module()
    vars(module).update(attributes)
    return module


def layer():
    return Float8Linear(4, 4)


REFUSALS = {
    "model must be an nn.Module": lambda: convert("model"),
    "format must be 'nvfp4' or 'mxfp4'": lambda: FP4Recipe("fp4"),
    "hadamard must be True or False": lambda: FP4Recipe(hadamard=16),
    "length must be a positive int": lambda: HealthMonitor(layer(), length=0),
    "optimizer must be torch's": lambda: initialize(layer(), "adam"),
    "skip= would do nothing": lambda: initialize(layer(), skip="lm_head"),
    "seed must be an int": lambda: AdamW(layer().parameters(), seed=0.5),
    "not torch.float64": lambda: AdamW(nn.Linear(2, 2).double().parameters()),
    "maps identifiers to ScalingMeta": lambda: setattr(ScalingModule(), "scaling_metas", {"a": 1}),
    "takes a tensor and a ScalingMeta": lambda: ScalingTensor(torch.ones(1), None),
    "is 1, not a ScalingMeta": lambda: ModelState().register_scaling_metas(
        holding(scaling_metas={"a": 1})
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_argument_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message]()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_strided_nested_input_is_refused():
    with pytest.raises(RuntimeError, match="must be jagged"):
        layer()(torch.nested.nested_tensor([torch.ones(1, 4), torch.ones(2, 4)]))


def test_a_quantized_weight_is_not_rounded_twice():
    converted = layer()
    converted.weight.__fewbits__ = {"packed": True}
    with pytest.raises(RuntimeError, match="quantized already"):
        converted(torch.ones(1, 4))


def test_a_backward_pass_through_a_reverted_layer_is_refused():
    converted = layer()
    loss = converted(torch.ones(1, 4)).sum()
    revert(converted)
    with pytest.raises(RuntimeError, match="was reverted"):
        loss.backward()


def test_a_plot_without_matplotlib_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="install the plot extra"):
        HealthMonitor(layer()).plot(tmp_path / "health.png")


def test_dtensors_that_cannot_be_multiplied_are_refused(world):
    mesh, converted = init_device_mesh("cpu", (1,)), layer()
    x = DTensor.from_local(torch.ones(1, 4), mesh, [Replicate()])
    with pytest.raises(TypeError, match="must both be DTensors"):
        converted(x)
    converted.weight = nn.Parameter(DTensor.from_local(torch.ones(4, 4), mesh, [Partial()]))
    with pytest.raises(ValueError, match="a weight placed as"):
        converted(x)


def test_the_hook_refuses_sparse_gradients(world):
    ddp = nn.parallel.DistributedDataParallel(nn.Embedding(4, 4, sparse=True))
    ddp.register_comm_hook(None, fp8_allreduce_hook)
    with pytest.raises(RuntimeError, match="a gradient is sparse"):
        ddp(torch.tensor([1])).sum().backward()


def test_o3_refuses_cpu_offload_and_a_model_that_has_been_gathered(world):
    mesh = init_device_mesh("cpu", (1,))
    offloaded = fully_shard(nn.Linear(4, 4), mesh=mesh, offload_policy=CPUOffloadPolicy(False))
    with pytest.raises(ValueError, match="without CPU offload"):
        initialize(offloaded, opt_level="O3")
    (gathered := fully_shard(nn.Linear(4, 4), mesh=mesh)).unshard()
    with pytest.raises(RuntimeError, match="before the model's first call"):
        initialize(gathered, opt_level="O3")
