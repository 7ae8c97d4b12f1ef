"""What a quantized tensor answers when torch.distributed shards, replicates or stages it.

FSDP2, for one, has no hook for making a shard: it calls ``chunk`` and ``new_zeros`` on the weight.
"""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._tensor.callers import GET_DTYPE, answers
from .._tensor.quantized import QuantizedTensor
from .._tensor.read_only import refuse_write
from .fsdp import describe, make_room, record_of, watch
from .shard import QuantizedShard, Whole, by_rows

Answer = Callable[..., Any]


def _answers_fsdp(function: Any) -> Callable[[Answer], None]:
    """The handler gets FSDP2's record of the parameter. A vector is left to be dequantized."""

    def register(handler: Answer) -> None:
        @answers(function, "._fsdp_param", "__init__")
        def answer(variables: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
            is_weight = type(weight) is QuantizedTensor and isinstance(weight, nn.Parameter)
            if not is_weight or weight.ndim < 2:
                return NotImplemented
            return handler(variables["self"], weight, *args, **kwargs)

    return register


def _ranks(record: Any) -> int:
    return getattr(record.mesh_info, "shard_mesh_size", 1)


def _as_shard(record: Any, weight: QuantizedTensor) -> QuantizedShard:
    return QuantizedShard(by_rows(weight), Whole(weight.scheme, len(weight), _ranks(record)))


def _obstacle(record: Any) -> str | None:
    if record.fsdp_placement.dim != 0:
        return "packed rows are not cut along another dimension. To keep it, give it Shard(0)"
    after_forward = record.post_forward_mesh_info
    if after_forward is not None and after_forward.shard_mesh_size != _ranks(record):
        return (
            "FSDP2 reshards only plain tensors to fewer ranks. To keep it, set "
            "reshard_after_forward to True or False"
        )
    return None


@_answers_fsdp(Tensor.is_contiguous)
def _is_contiguous(record: Any, weight: QuantizedTensor, **_: Any) -> bool:
    """A stack of experts is cut between experts, however each is packed."""
    if weight._transposed and weight.ndim == 2:
        raise ValueError(
            f"fully_shard: {describe(record)} is quantized to {weight.scheme}, and its blocks run "
            "down the rows that FSDP2 would cut. Quantize with skip= for it, or keep it whole on "
            "each rank with ignored_params."
        )
    return True


@_answers_fsdp(Tensor.stride)
def _stride(record: Any, weight: QuantizedTensor, *dim: int) -> Any:
    return torch.empty(weight.shape, device="meta").stride(*dim)


@_answers_fsdp(torch.chunk)
def _chunk(record: Any, weight: QuantizedTensor, count: int, dim: int = 0) -> Any:
    weight.requires_grad_(False)  # FSDP2 thaws a wrapper that it moves to the mesh's device
    if obstacle := _obstacle(record):
        warnings.warn(
            f"fully_shard: the shards of {describe(record)} lose their {weight.scheme} packing, "
            f"because {obstacle}.",
            stacklevel=1,
        )
        return torch.chunk(weight.dequantize(), count, dim)
    watch(record)
    shard, length = _as_shard(record, weight), len(weight)
    step = shard._whole.share
    return [shard.cut(min(i * step, length), min(i * step + step, length)) for i in range(count)]


@_answers_fsdp(Tensor.new_zeros)
def _new_zeros(record: Any, weight: QuantizedTensor, size: torch.Size, **options: Any) -> Any:
    if _obstacle(record):
        return NotImplemented
    return _as_shard(record, weight).new_zeros(size, **options)


@answers(torch.chunk, ".placement_types", "_shard_tensor")
def _chunk_to_scatter(variables: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """torch crashes on scattering any wrapper subclass, so ``distribute_tensor`` gets values."""
    if variables["src_data_rank"] is None:
        return NotImplemented
    return torch.chunk(tensor._values_for_reading(), *args, **kwargs)


# The dispatcher does not look into the lists that these collectives take, and gloo would follow
# their tensors' pointers. Each tensor is first asked if it is complex, and then for a real view.
@answers(Tensor.is_complex, ".distributed_c10d", "scatter")
def _is_to_scatter(variables: Any, tensor: Any) -> bool:
    return tensor is not variables["tensor"]


@answers(torch.view_as_real, ".distributed_c10d", "scatter")
def _values_to_scatter(variables: Any, tensor: Any) -> Any:
    return tensor._values_for_reading().contiguous()


@answers(GET_DTYPE, ".distributed_c10d", "all_gather")
@answers(GET_DTYPE, ".distributed_c10d", "gather")
def _dtype_to_gather(variables: Any, tensor: Any) -> Any:
    if tensor is not variables["tensor"]:
        raise refuse_write("Gathering")
    return NotImplemented


@answers(Tensor.view_as, ".tensor._api", "full_tensor")
def _view_whole(variables: Any, tensor: Any, other: Any) -> Any:
    """Where one rank has every row, no all-gather has dequantized them."""
    return tensor._values_for_reading() if isinstance(tensor, QuantizedShard) else NotImplemented


@answers(torch.ops.aten.detach.default, ".checkpoint.state_dict", "_get_model_state_dict")
def _detach_whole(variables: Any, tensor: Any) -> Any:
    """The same for a full state dict."""
    is_whole = isinstance(tensor, QuantizedShard) and tensor._whole.ranks == 1
    wanted = is_whole and variables["info"].full_state_dict
    return tensor._values_for_reading() if wanted else NotImplemented


@answers(Tensor.to, "._state_dict_utils", "_broadcast_tensors")
def _to_broadcast(variables: Any, tensor: Any, *args: Any) -> Any:
    """The other ranks expect plain values."""
    return tensor._values_for_reading().contiguous().to(*args)


@answers(Tensor.copy_, "._state_dict_utils", "_distribute_tensors")
def _copy_broadcast(variables: Any, shard: Any, source: Tensor) -> Any:
    """It writes straight into the parameter, before any hook of ``load_state_dict`` runs."""
    parameter = variables["local_state"]
    if (record := record_of(parameter)) is None:
        return NotImplemented
    make_room(record, source)
    return NotImplemented if record_of(parameter) else parameter._local_tensor.copy_(source)


@answers(Tensor.new_empty, "._state_dict_stager", "_offload_tensor")
def _new_to_stage(variables: Any, tensor: Any, size: Any, device: Any) -> Any:
    """It copies only attributes into the result, so a plain one would be saved uninitialised."""
    return tensor.to(device, copy=True) if tensor is variables["x"] else NotImplemented


class _Sent(Tensor):
    """Stands in for a weight whose codes and scales have been broadcast already."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


@answers(Tensor.detach, ".distributed.utils", "_sync_module_states")
def _detach_to_replicate(variables: Any, tensor: Any) -> Any:
    """DDP would send dequantized values and write them back. All go packed when it meets one."""
    if type(tensor) is not QuantizedTensor:
        return NotImplemented
    if not any(isinstance(state, _Sent) for state in variables["module_states"]):
        module, group = variables["module"], variables["process_group"]
        named = dict(module.named_parameters())
        if variables["broadcast_buffers"]:
            named |= dict(module.named_buffers())
        weights = {
            name: weight
            for name, weight in named.items()
            if type(weight) is QuantizedTensor
            and name not in variables["params_and_buffers_to_ignore"]
        }
        _require_same_packing(weights, group, tensor.device)
        parts = [part for weight in weights.values() for part in weight._parts()]
        bucket_size, source = variables["broadcast_bucket_size"], variables["src"]
        dist._broadcast_coalesced(group, parts, bucket_size, source)  # type: ignore[attr-defined]
    return torch.zeros(1, dtype=torch.uint8, device=tensor.device).as_subclass(_Sent)


def _require_same_packing(
    weights: dict[str, QuantizedTensor], group: Any, device: torch.device
) -> None:
    """Two schemes can have the same size, and one's bytes would then be read as the other's."""
    packings = repr([(name, weight._packing()) for name, weight in weights.items()])
    mine = torch.tensor(list(hashlib.sha256(packings.encode()).digest()), device=device)
    everyones = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(everyones, mine, group)
    if others := [rank for rank, it in enumerate(everyones) if not torch.equal(it, everyones[0])]:
        raise RuntimeError(
            f"DistributedDataParallel: ranks {others} differ from rank 0 in the names, schemes or "
            "shapes of their quantized weights. Quantize with the same arguments on every rank."
        )
