"""What a quantized tensor answers when torch.distributed shards, scatters or stages it.

FSDP2 has no hook for making a shard: it calls ``chunk`` and ``new_zeros`` on the parameter. Anyone
else who calls those must get ordinary tensors, and only the call stack tells the two apart.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ._fsdp import describe, make_room, record_of, watch
from ._read_only import SPECIAL_ANSWERS
from ._shard import QuantizedShard, Whole, by_rows
from ._tensor import QuantizedTensor

Answer = Callable[..., Any]


def _answers(function: Any, module: str, caller: str) -> Callable[[Answer], None]:
    """While torch's ``caller`` runs, the handler gets its variables and then the arguments."""

    def register(handler: Answer) -> None:
        def answer(*args: Any, **kwargs: Any) -> Any:
            frame: FrameType | None = sys._getframe(1)
            while frame is not None:
                if frame.f_code.co_name == caller and frame.f_globals["__name__"].endswith(module):
                    return handler(frame.f_locals, *args, **kwargs)
                frame = frame.f_back
            return NotImplemented

        SPECIAL_ANSWERS.setdefault(function, []).append(answer)

    return register


def _answers_fsdp(function: Any) -> Callable[[Answer], None]:
    """The handler gets FSDP2's record of the parameter. A vector is left to be dequantized."""

    def register(handler: Answer) -> None:
        @_answers(function, "._fsdp_param", "__init__")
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


@_answers(torch.chunk, ".placement_types", "_shard_tensor")
def _chunk_to_scatter(variables: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """torch crashes on scattering any wrapper subclass, so ``distribute_tensor`` gets values."""
    if variables["src_data_rank"] is None:
        return NotImplemented
    return torch.chunk(tensor._values_for_reading(), *args, **kwargs)


@_answers(Tensor.view_as, ".tensor._api", "full_tensor")
def _view_whole(variables: Any, tensor: Any, other: Any) -> Any:
    """Where one rank has every row, no all-gather has dequantized them."""
    return tensor._values_for_reading() if isinstance(tensor, QuantizedShard) else NotImplemented


@_answers(torch.ops.aten.detach.default, ".checkpoint.state_dict", "_get_model_state_dict")
def _detach_whole(variables: Any, tensor: Any) -> Any:
    """The same for a full state dict."""
    is_whole = isinstance(tensor, QuantizedShard) and tensor._whole.ranks == 1
    wanted = is_whole and variables["info"].full_state_dict
    return tensor._values_for_reading() if wanted else NotImplemented


@_answers(Tensor.to, "._state_dict_utils", "_broadcast_tensors")
def _to_broadcast(variables: Any, tensor: Any, *args: Any) -> Any:
    """The other ranks expect plain values."""
    return tensor._values_for_reading().contiguous().to(*args)


@_answers(Tensor.copy_, "._state_dict_utils", "_distribute_tensors")
def _copy_broadcast(variables: Any, shard: Any, source: Tensor) -> Any:
    """It writes straight into the parameter, before any hook of ``load_state_dict`` runs."""
    parameter = variables["local_state"]
    if (record := record_of(parameter)) is None:
        return NotImplemented
    make_room(record, source)
    return NotImplemented if record_of(parameter) else parameter._local_tensor.copy_(source)


@_answers(Tensor.new_empty, "._state_dict_stager", "_offload_tensor")
def _new_to_stage(variables: Any, tensor: Any, size: Any, device: Any) -> Any:
    """It copies only attributes into the result, so a plain one would be saved uninitialised."""
    return tensor.to(device, copy=True) if tensor is variables["x"] else NotImplemented
