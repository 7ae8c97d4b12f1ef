"""``base_weight_sharding``, through FSDP2, which is imported late because that takes a second."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .layout import Layout

# Each new mesh makes process groups, so layers share one.
_meshes: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


class Shards(NamedTuple):
    """How a layer is sharded, and what its weight's bytes mean if they are packed."""

    layout: Layout | None
    mesh: Any
    placements: Any

    def own_part(self, whole: Tensor) -> Tensor:
        """This rank's shard, without communication. A DTensor is returned as it is."""
        from torch.distributed.tensor import DTensor, distribute_tensor

        if isinstance(whole, DTensor):
            return whole
        part = distribute_tensor(whole.detach(), self.mesh, self.placements, src_data_rank=None)
        return part.clone()  # a slice would keep the whole alive


def mesh_of(shards: int, device: torch.device) -> Any:
    """Each group of ``shards`` consecutive ranks holds one replica of a layer."""
    subject = f"LoRAConfig: base_weight_sharding={shards}"
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(f"{subject} needs a process group. Call init_process_group first.")
    replicas, rest = divmod(dist.get_world_size(), shards)
    if rest:
        raise ValueError(f"{subject} must divide the world size, {dist.get_world_size()}.")
    if device.type == "meta":
        raise ValueError(f"{subject} shards each layer as it is built. Leave device='meta' out.")
    key = dist.group.WORLD, shards, device.type
    if (mesh := _meshes.get(key)) is None:
        from torch.distributed.device_mesh import init_device_mesh

        shape = (replicas, shards) if replicas > 1 else (shards,)
        names = ("replicate", "shard")[-len(shape) :]
        mesh = _meshes[key] = init_device_mesh(device.type, shape, mesh_dim_names=names)
    return mesh


def shard_base(layer: Any, layout: Layout | None, mesh: Any, *, offload: bool) -> Shards:
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    weight = layer.weight
    if layout is not None:
        # torch 2.7 shards only floating parameters, but takes any that replaces one afterwards.
        layer.weight = nn.Parameter(torch.empty(weight.shape, device="meta"), requires_grad=False)
    policy = CPUOffloadPolicy(pin_memory=mesh.device_type != "cpu") if offload else OffloadPolicy()
    fully_shard(layer, mesh=mesh, reshard_after_forward=True, offload_policy=policy)
    shards = Shards(layout, mesh, layer.weight.placements)
    if layout is not None:
        part = shards.own_part(weight.data)
        layer.weight = nn.Parameter(part.cpu() if offload else part, requires_grad=False)
    return shards


def shard_adapters(adapters: list[nn.Module], mesh: Any) -> None:
    """FSDP2 then averages their gradients. An outer ``fully_shard`` would not reach them."""
    from torch.distributed.fsdp import fully_shard

    for adapter in adapters:
        fully_shard(adapter, mesh=mesh, reshard_after_forward=False)
