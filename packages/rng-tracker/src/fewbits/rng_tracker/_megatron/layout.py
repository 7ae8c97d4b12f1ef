"""Megatron's process groups, on a torch DeviceMesh."""

from __future__ import annotations

import datetime
import math
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from .. import _internals
from .._arguments import integer, refuse_options
from .generators import CPU, default_device

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# For each of Megatron's groups, the names of the mesh dimensions that it spans.
_AXES = {
    "tp": ("tp",),
    "cp": ("cp",),
    "dp": ("dp", "dp_replicate", "dp_shard", "fsdp", "ep"),
    "pp": ("pp",),
    "ep": ("ep",),
    "etp": ("tp",),
}
# Not an axis of the layout that a tracker's state records.
_GROUPS = _AXES | {"dp_cp": _AXES["dp"] + _AXES["cp"]}
_LONGEST_MINUTES = 1_000_000


@dataclass
class _State:
    world: Any = None
    started_world: bool = False
    groups: dict[str, dist.ProcessGroup] = field(default_factory=dict)
    # Meshes and groups are reused rather than destroyed: DTensor's caches take equal meshes for
    # one another, and would go on using a destroyed group.
    made: dict[object, Any] = field(default_factory=dict)


_state = _State()


def _world() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def model_parallel_is_initialized() -> bool:
    return bool(_state.groups) and _state.world is dist.group.WORLD


def initialize_model_parallel(
    tensor_model_parallel_size: int = 1,
    pipeline_model_parallel_size: int = 1,
    virtual_pipeline_model_parallel_size: int | None = None,
    *,
    context_parallel_size: int = 1,
    expert_model_parallel_size: int = 1,
    expert_tensor_parallel_size: int | None = None,
    distributed_timeout_minutes: float | None = None,
    mesh: DeviceMesh | None = None,
) -> DeviceMesh:
    """Builds Megatron's groups and returns their mesh, with dimensions pp, dp, cp and tp.

    Every rank must call it. Instead of sizes, pass a ``mesh`` of the whole world with dimensions
    named tp, pp, cp, ep, dp, dp_replicate, dp_shard or fsdp. If torch.distributed has not been
    started, it is started from the launcher's environment, or else for this process alone.
    Unless the program has chosen GPUs itself, or started gloo, each rank's current device becomes
    the GPU that ``LOCAL_RANK`` names.

    ``distributed_timeout_minutes`` limits how long a collective of the world, of the mesh or of
    these groups waits for a rank that has gone silent. torch's default is 10 with NCCL, and
    otherwise 30.
    """
    operation = "initialize_model_parallel"
    refuse_options(
        operation, virtual_pipeline_model_parallel_size=virtual_pipeline_model_parallel_size
    )
    if model_parallel_is_initialized():
        raise RuntimeError(f"{operation}: already initialized. Call destroy_model_parallel first.")
    if expert_tensor_parallel_size is None:
        expert_tensor_parallel_size = tensor_model_parallel_size
    given = {
        "tensor_model_parallel_size": tensor_model_parallel_size,
        "pipeline_model_parallel_size": pipeline_model_parallel_size,
        "context_parallel_size": context_parallel_size,
        "expert_model_parallel_size": expert_model_parallel_size,
        "expert_tensor_parallel_size": expert_tensor_parallel_size,
    }
    sizes = [integer(operation, name, size, least=1) for name, size in given.items()]
    tp, pp, cp, ep, etp = sizes
    timeout = None if distributed_timeout_minutes is None else _minutes(distributed_timeout_minutes)
    if mesh is not None:
        _check_mesh(mesh, sizes)
        _join_world()
        experts = mesh.mesh, tuple(mesh.mesh_dim_names or ())
    else:
        dp = _data_parallel_size(tensor=tp, context=cp, pipeline=pp)
        expert_dp = _data_parallel_size(expert_tensor=etp, expert=ep, pipeline=pp)
        _join_world()
        mesh = _dense_mesh((pp, dp, cp, tp))
        # Expert layers divide the same ranks in their own way.
        experts = mesh.mesh.reshape(pp, expert_dp, ep, etp), ("pp", "dp", "ep", "tp")
    dense = mesh.mesh, tuple(mesh.mesh_dim_names or ())
    grids = {axis: experts if axis in ("ep", "etp") else dense for axis in _GROUPS}
    _state.groups = {axis: _group(mesh, *grid, axis) for axis, grid in grids.items()}
    if timeout is not None:
        # A mesh's groups do not inherit the world's.
        for group in dist.group.WORLD, *mesh.get_all_groups(), *_state.groups.values():
            _internals.set_timeout(timeout, group)
    return mesh


def destroy_model_parallel() -> None:
    """Forgets the layout, so that another can be built. Does nothing if there is none."""
    global _state
    _state.groups = {}
    if _state.started_world:
        if _state.world is dist.group.WORLD:
            dist.destroy_process_group()
        _state = _State()


def _minutes(minutes: object) -> datetime.timedelta:
    if not isinstance(minutes, int | float) or not 0 < minutes <= _LONGEST_MINUTES:
        raise ValueError(
            "initialize_model_parallel: distributed_timeout_minutes must be a number above 0 and "
            f"up to {_LONGEST_MINUTES}, not {minutes!r}."
        )
    return datetime.timedelta(minutes=minutes)


def _data_parallel_size(**sizes: int) -> int:
    world = _world()[1]
    if world % math.prod(sizes.values()):
        product = " x ".join(f"{name} {size}" for name, size in sizes.items())
        raise ValueError(
            f"initialize_model_parallel: the world size, {world}, is not divisible by the parallel "
            f"sizes ({product}). Change the sizes, or the number of processes."
        )
    return world // math.prod(sizes.values())


def _check_mesh(mesh: DeviceMesh, sizes: list[int]) -> None:
    known = sorted({name for names in _AXES.values() for name in names})
    names = getattr(mesh, "mesh_dim_names", None)
    if max(sizes) > 1:
        problem = "pass either sizes or a mesh, not both"
    elif not names or not set(names) <= set(known):
        problem = f"mesh must be a DeviceMesh with dimensions named from {known}, not {names}"
    elif mesh.size() != _world()[1]:
        problem = f"the mesh must hold all {_world()[1]} ranks, and holds {mesh.size()}"
    else:
        return
    raise ValueError(f"initialize_model_parallel: {problem}.")


def _join_world() -> None:
    global _state
    alone = not dist.is_initialized() and _world()[1] == 1
    if not dist.is_initialized():
        backend = dist.get_default_backend_for_device(default_device())
        if alone:
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=0, world_size=1)
        else:
            dist.init_process_group(backend)
    if _state.world is not dist.group.WORLD:
        _select_local_gpu()
        _state = _State(dist.group.WORLD, started_world=alone)


def _select_local_gpu() -> None:
    """Every process starts on GPU 0, and torch's mesh moves it only if CUDA is still untouched."""
    if "LOCAL_RANK" not in os.environ or default_device() == CPU or dist.get_backend() == "gloo":
        return
    rank, local_rank = dist.get_rank(), int(os.environ["LOCAL_RANK"])
    current = torch.accelerator.current_device_index()
    # If the host's first rank is not on GPU 0, the program has assigned the GPUs itself.
    store = _internals.default_store()
    store.set(f"fewbits/gpu/{rank}", str(current))
    if current == 0 and store.get(f"fewbits/gpu/{max(rank - local_rank, 0)}") == b"0":
        # A launcher may show each rank only one GPU.
        torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())


def _dense_mesh(shape: tuple[int, ...]) -> DeviceMesh:
    from torch.distributed.device_mesh import init_device_mesh

    if shape not in _state.made:
        device = CPU if dist.get_backend() == "gloo" else default_device()
        names = "pp", "dp", "cp", "tp"
        _state.made[shape] = init_device_mesh(device.type, shape, mesh_dim_names=names)
    mesh: DeviceMesh = _state.made[shape]
    return mesh


def _group(
    mesh: DeviceMesh, grid: torch.Tensor, names: tuple[str, ...], axis: str
) -> dist.ProcessGroup:
    """This rank's group along an axis of a grid of ranks: the mesh's own, if it has one."""

    def along(ranks: torch.Tensor, dims: list[int]) -> list[list[int]]:
        others = [dim for dim in range(ranks.ndim) if dim not in dims]
        size = math.prod(ranks.shape[dim] for dim in dims)
        return sorted(ranks.permute(*others, *dims).reshape(-1, size).tolist())

    rank_lists = along(grid, [dim for dim, name in enumerate(names) if name in _GROUPS[axis]])
    for dim in range(mesh.ndim):
        if along(mesh.mesh, [dim]) == rank_lists:
            return mesh.get_group(dim)
    if str(rank_lists) not in _state.made:
        _state.made[str(rank_lists)] = dist.new_subgroups_by_enumeration(rank_lists)[0]
    group: dist.ProcessGroup = _state.made[str(rank_lists)]
    return group


def group_along(axis: str, operation: str) -> dist.ProcessGroup:
    if not model_parallel_is_initialized():
        raise RuntimeError(f"{operation}: call initialize_model_parallel first.")
    return _state.groups[axis]


def rank_and_size(axis: str, operation: str) -> tuple[int, int]:
    """Along one axis of parallelism. A single process needs no groups."""
    if _world()[1] == 1:
        return 0, 1
    group = group_along(axis, operation)
    return group.rank(), group.size()


def splits_samples() -> bool:
    """Whether the layout lets several ranks each hold a part of one sample."""
    axes = ("tp", "cp", "etp") if model_parallel_is_initialized() else ()
    return any(_state.groups[axis].size() > 1 for axis in axes)


def describe_layout() -> dict[str, list[int]]:
    """Rank and size along every axis. Without groups, the world is data parallel."""
    world = list(_world())
    if not model_parallel_is_initialized():
        return {"world": world} | {axis: world if axis == "dp" else [0, 1] for axis in _AXES}
    return {"world": world} | {axis: list(rank_and_size(axis, "state_dict")) for axis in _AXES}
