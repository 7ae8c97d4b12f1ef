"""The only module that reads or changes ``FSDPParam``, FSDP2's private record of a parameter.

FSDP2 has hooks for the all-gather, which QuantizedShard implements. It has none to tell a tensor
the options of ``fully_shard``, and none to replace a shard by another kind of tensor: it keeps the
all-gather buffers that it made for the first. ``dequantize_model`` and loading other values need
that replacement. The sharding tests run on the oldest and the newest torch to catch any change.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._tensor.quantized import QuantizedTensor
from .shard import QuantizedShard, Whole, with_row_scales

# FSDP2's record of each parameter whose shards are packed.
_packed: weakref.WeakSet[Any] = weakref.WeakSet()


def _describe(record: Any) -> str:
    return f"{type(record._module_info.module).__name__}.{record._module_info.param_name}"


def _ranks(record: Any) -> int:
    return getattr(record.mesh_info, "shard_mesh_size", 1)


def require_shardable(record: Any, weight: QuantizedTensor) -> None:
    if weight._transposed and weight.ndim == 2:
        raise ValueError(
            f"fully_shard: {_describe(record)} is quantized to {weight.scheme}, and its blocks run "
            "down the rows that FSDP2 would cut. Quantize with skip= for it, or keep it whole on "
            "each rank with ignored_params."
        )


def _reason_to_dequantize(record: Any) -> str | None:
    if record.fsdp_placement.dim != 0:
        return "packed rows are not cut along another dimension. To keep it, give it Shard(0)"
    after_forward = record.post_forward_mesh_info
    if after_forward is not None and after_forward.shard_mesh_size != _ranks(record):
        return (
            "FSDP2 reshards only plain tensors to fewer ranks. To keep it, set "
            "reshard_after_forward to True or False"
        )
    return None


def new_shard(record: Any, weight: QuantizedTensor, size: torch.Size) -> Tensor:
    """The zeros into which FSDP2 copies this rank's rows: packed, if its options allow that."""
    weight.requires_grad_(False)  # FSDP2 sets it on a wrapper that it moves to the mesh's device
    if reason := _reason_to_dequantize(record):
        warnings.warn(
            f"fully_shard: the shards of {_describe(record)} lose their {weight.scheme} packing, "
            f"because {reason}.",
            stacklevel=1,
        )
        return torch.zeros(size, dtype=weight.dtype, device=weight.device)
    _packed.add(record)
    hook = functools.partial(_before_loading, record)
    record._module_info.module.register_load_state_dict_pre_hook(hook)
    rows = with_row_scales(weight)
    scale = rows.packed.global_scale
    runs = max(scale.numel() // len(weight), 1) if scale is not None else 1
    whole = Whole(weight.scheme, len(weight), _ranks(record), runs)
    return QuantizedShard(rows, whole).new_zeros(size)


def load_into(parameter: Any, rows: Tensor) -> Any:
    """Dequantizes a shard that cannot hold these rows and copies them in; else NotImplemented."""
    record = next((it for it in _packed if getattr(it, "sharded_param", None) is parameter), None)
    if record is None:
        return NotImplemented
    _unpack_unless_it_fits(record, rows)
    return NotImplemented if record in _packed else parameter._local_tensor.copy_(rows)


def _before_loading(
    record: Any, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any
) -> None:
    incoming = getattr(state.get(prefix + record._module_info.param_name), "_local_tensor", None)
    if record in _packed and incoming is not None:
        _unpack_unless_it_fits(record, incoming, metadata.get("assign_to_params_buffers", False))


def _unpack_unless_it_fits(record: Any, incoming: Tensor, is_assigned: bool = False) -> None:
    """Unpacks the weight unless every rank can keep its rows packed. All of them must call it."""
    shard = record.sharded_param._local_tensor
    if is_assigned:
        fits = isinstance(incoming, QuantizedShard) and shard._rows._is_packed_like(incoming._rows)
    else:  # a wrong shape is left for torch to report
        fits = incoming.shape != shard.shape or shard.can_take(incoming)
    everywhere = torch.tensor(int(fits), device=record.device)
    if shard._whole.ranks > 1:
        dist.all_reduce(everywhere, dist.ReduceOp.MIN, record.mesh_info.shard_process_group)
    if not everywhere:
        warnings.warn(
            f"load_state_dict: the shards of {_describe(record)} lose their {shard._whole.scheme} "
            "packing, because they are given other values that are not packed alike. To keep it, "
            "load and quantize before fully_shard.",
            stacklevel=1,
        )
        _unpack(record)


def unpack_shards(model: nn.Module) -> None:
    modules = set(model.modules())
    for record in list(_packed):
        if record._module_info.module in modules and hasattr(record, "sharded_param"):
            _unpack(record)


@torch.no_grad()
def _unpack(record: Any) -> None:
    _packed.discard(record)
    parameter, length = record.sharded_param, record.padded_sharded_param_size[0]
    shard = parameter._local_tensor
    if not isinstance(shard, QuantizedShard):
        return
    padded = shard.padded(length)._values_for_reading()
    padded = padded.pin_memory() if record.pin_memory and not padded.is_meta else padded
    parameter._local_tensor, record._sharded_param_data = padded[: len(shard)], padded.view(-1)
    # The next all-gather then makes its buffers anew.
    record.all_gather_outputs = []
    gathered = vars(record).pop("_unsharded_param", None)
    record._init_extensions()
    if record.sharded_state.name == "UNSHARDED":  # FSDP2 will not gather before it next runs
        values = gathered.dequantize()
        buffer = values.new_zeros(length * shard._whole.ranks, *values.shape[1:])
        buffer[: len(values)] = values
        record.all_gather_outputs = [buffer.view(-1)]
        record.init_unsharded_param()
        record.to_unsharded()
