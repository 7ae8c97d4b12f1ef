"""What a quantized tensor answers when accelerate moves or offloads it."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
from torch import Tensor

from .._tensor.callers import GET_DTYPE, GET_SHAPE, answers, variables_of
from .._tensor.quantized import QuantizedTensor

_MODELING = "accelerate.utils.modeling"
_SETTER = _MODELING, "set_module_tensor_to_device"
_WRITER = "accelerate.utils.offload", "offload_weight"
_OFFLOAD_VERSION = 1


# accelerate keeps one array on disk for each weight. Ours is flat bytes: a digest of the packing,
# and then the parts. The weight that stays behind on the meta device says what they mean.
def _digest(weight: QuantizedTensor) -> Tensor:
    digest = hashlib.sha256(repr((_OFFLOAD_VERSION, weight._packing())).encode()).digest()
    return torch.tensor(list(digest[:16]), dtype=torch.uint8, device="cpu")


def _will_be_read_packed(variables: Any, weight: Any) -> bool:
    if type(weight) is not QuantizedTensor or weight is not variables["weight"]:
        return False
    if (loader := variables_of(_MODELING, "load_checkpoint_in_model")) is None:
        return True
    module, _, name = variables["weight_name"].rpartition(".")
    return weight._is_packed_like(getattr(loader["model"].get_submodule(module), name))


@answers(GET_DTYPE, *_WRITER)
def _dtype_to_write(variables: Any, weight: Any) -> Any:
    return torch.uint8 if _will_be_read_packed(variables, weight) else NotImplemented


@answers(Tensor.cpu, *_WRITER)
def _bytes_to_write(variables: Any, weight: Any) -> Any:
    if not _will_be_read_packed(variables, weight):
        return NotImplemented
    parts = [part.cpu().reshape(-1).view(torch.uint8) for part in weight._parts()]
    return torch.cat([_digest(weight), *parts])


def _is_bytes(value: Any) -> bool:
    return type(value) is Tensor and value.dtype == torch.uint8 and value.ndim == 1


def _is_given_bytes(variables: Any, weight: Any) -> bool:
    return weight is variables.get("old_value") and _is_bytes(variables["value"])


@answers(GET_SHAPE, *_SETTER)
def _shape_to_read(variables: Any, weight: Any) -> Any:
    return variables["value"].shape if _is_given_bytes(variables, weight) else NotImplemented


@answers(GET_DTYPE, *_SETTER)
def _dtype_to_read(variables: Any, weight: Any) -> Any:
    return torch.uint8 if _is_given_bytes(variables, weight) else NotImplemented


def _from_bytes(data: Tensor, like: QuantizedTensor) -> QuantizedTensor | None:
    digest = _digest(like)
    sizes = [len(digest), *(part.nbytes for part in like._parts())]
    if len(data) != sum(sizes):
        return None
    pieces = iter(data.split(sizes))
    if not torch.equal(next(pieces).cpu(), digest):
        return None
    return like._map(lambda part: next(pieces).clone().view(part.dtype).view(part.shape))


def weight_being_replaced() -> Any:
    """The weight whose class accelerate is calling to make its replacement, or None."""
    return (variables_of(*_SETTER) or {}).get("old_value")


@answers(QuantizedTensor, *_SETTER)
def _restore(variables: Any, value: Tensor) -> Any:
    old = variables["old_value"]
    if not (isinstance(old, QuantizedTensor) and _is_bytes(value)):
        return NotImplemented
    with torch._C.DisableTorchFunctionSubclass():  # for its true shape and dtype
        if (weight := _from_bytes(value, old)) is None:
            raise ValueError(
                f"offload: the bytes on disk are not those of a {old.scheme} weight of shape "
                f"{tuple(old.shape)}. Give each model an empty offload folder."
            )
    return weight
