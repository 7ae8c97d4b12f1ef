"""The weights that FSDP2 holds packed, and how one gives way to plain shards."""

from __future__ import annotations

import functools
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .shard import QuantizedShard

# FSDP2's record of each parameter whose shards are packed.
_packed: weakref.WeakSet[Any] = weakref.WeakSet()


def describe(record: Any) -> str:
    return f"{type(record._module_info.module).__name__}.{record._module_info.param_name}"


def watch(record: Any) -> None:
    _packed.add(record)
    hook = functools.partial(_before_loading, record)
    record._module_info.module.register_load_state_dict_pre_hook(hook)


def record_of(parameter: Tensor) -> Any:
    return next((it for it in _packed if getattr(it, "sharded_param", None) is parameter), None)


def _before_loading(
    record: Any, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any
) -> None:
    incoming = getattr(state.get(prefix + record._module_info.param_name), "_local_tensor", None)
    if record in _packed and incoming is not None:
        make_room(record, incoming, is_assigned=metadata.get("assign_to_params_buffers", False))


def make_room(record: Any, incoming: Tensor, is_assigned: bool = False) -> None:
    """Unpacks the weight unless every rank can keep its rows packed. All of them must call it."""
    shard = record.sharded_param._local_tensor
    if is_assigned:
        fits = isinstance(incoming, QuantizedShard) and shard.is_packed_like(incoming)
    else:  # a wrong shape is left for torch to report
        fits = incoming.shape != shard.shape or shard.can_take(incoming)
    everywhere = torch.tensor(int(fits), device=record.device)
    if shard._whole.ranks > 1:
        dist.all_reduce(everywhere, dist.ReduceOp.MIN, record.mesh_info.shard_process_group)
    if not everywhere:
        warnings.warn(
            f"load_state_dict: the shards of {describe(record)} lose their {shard._whole.scheme} "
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
