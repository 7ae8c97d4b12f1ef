"""What a quantized tensor answers when torch.distributed shards, scatters or stages it.

FSDP2 has no hook for making a shard: it calls ``chunk`` and ``new_zeros`` on the parameter. Anyone
else who calls those must get ordinary tensors, and only the call stack tells the two apart.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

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


def _as_shard(record: Any, weight: QuantizedTensor) -> QuantizedShard:
    ranks = getattr(record.mesh_info, "shard_mesh_size", 1)
    return QuantizedShard(by_rows(weight), Whole(weight.scheme, len(weight), ranks))


def _refusal(record: Any, weight: QuantizedTensor, problem: str) -> ValueError:
    place = record._module_info
    return ValueError(
        f"fully_shard: {type(place.module).__name__}.{place.param_name} is quantized to "
        f"{weight.scheme}, and {problem}, or keep it whole on each rank with ignored_params."
    )


@_answers_fsdp(Tensor.is_contiguous)
def _is_contiguous(record: Any, weight: QuantizedTensor, **_: Any) -> bool:
    """A stack of experts is cut between experts, however each is packed."""
    if weight._transposed and weight.ndim == 2:
        problem = "its blocks run down the rows that FSDP2 would cut. Quantize with skip= for it"
        raise _refusal(record, weight, problem)
    return True


@_answers_fsdp(Tensor.stride)
def _stride(record: Any, weight: QuantizedTensor, *dim: int) -> Any:
    return torch.empty(weight.shape, device="meta").stride(*dim)


@_answers_fsdp(torch.chunk)
def _chunk(record: Any, weight: QuantizedTensor, count: int, dim: int = 0) -> list[QuantizedShard]:
    after_forward = record.post_forward_mesh_info
    if dim != 0:
        raise _refusal(record, weight, f"cannot be cut along dimension {dim}. Give it Shard(0)")
    if after_forward is not None and after_forward.shard_mesh_size != count:
        problem = "cannot be resharded to fewer ranks. Set reshard_after_forward to True or False"
        raise _refusal(record, weight, problem)
    weight.requires_grad_(False)  # FSDP2 thaws a wrapper that it moves to the mesh's device
    shard, length = _as_shard(record, weight), len(weight)
    step = -(-length // count)
    return [shard.cut(min(i * step, length), min(i * step + step, length)) for i in range(count)]


@_answers_fsdp(Tensor.new_zeros)
def _new_zeros(record: Any, weight: QuantizedTensor, size: torch.Size, **options: Any) -> Tensor:
    return _as_shard(record, weight).new_zeros(size, **options)


@_answers(torch.chunk, ".placement_types", "_shard_tensor")
def _chunk_to_scatter(variables: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """torch crashes on scattering any wrapper subclass, so ``distribute_tensor`` gets values."""
    if variables["src_data_rank"] is None:
        return NotImplemented
    return torch.chunk(tensor._values_for_reading(), *args, **kwargs)


@_answers(Tensor.new_empty, "._state_dict_stager", "_offload_tensor")
def _new_to_stage(variables: Any, tensor: Any, size: Any, device: Any) -> Any:
    """It copies only attributes into the result, so a plain one would be saved uninitialised."""
    return tensor.to(device, copy=True) if tensor is variables["x"] else NotImplemented
