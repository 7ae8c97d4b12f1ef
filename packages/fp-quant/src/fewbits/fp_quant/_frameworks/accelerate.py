"""A quantized weight as the one flat array that accelerate keeps on disk for each weight.

The array holds a digest of the scheme and shape, and then the codes and scales. The weight that
stays behind on the meta device says what they mean.
"""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

from .._tensor.quantized import QuantizedTensor

_OFFLOAD_VERSION = 1


def _digest(weight: QuantizedTensor) -> Tensor:
    digest = hashlib.sha256(repr((_OFFLOAD_VERSION, weight._packing())).encode()).digest()
    return torch.tensor(list(digest[:16]), dtype=torch.uint8, device="cpu")


def to_bytes(weight: QuantizedTensor) -> Tensor:
    parts = [part.cpu().reshape(-1).view(torch.uint8) for part in weight._parts()]
    return torch.cat([_digest(weight), *parts])


def is_bytes(value: object) -> bool:
    return type(value) is Tensor and value.dtype == torch.uint8 and value.ndim == 1


def from_bytes(data: Tensor, like: QuantizedTensor) -> QuantizedTensor:
    digest, sizes = _digest(like), [part.nbytes for part in like._parts()]
    header, body = data[: len(digest)], data[len(digest) :]
    if len(body) != sum(sizes) or not torch.equal(header.cpu(), digest):
        raise ValueError(
            f"offload: the bytes on disk are not those of a {like.scheme} weight of shape "
            f"{tuple(like.shape)}. Give each model an empty offload folder."
        )
    pieces = iter(body.split(sizes))
    return like._map(lambda part: next(pieces).clone().view(part.dtype).view(part.shape))
