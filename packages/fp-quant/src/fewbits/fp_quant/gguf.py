"""Reads and writes the tensors of GGUF files, keeping MXFP4 packed. Needs the ``gguf`` extra."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from torch import Tensor

from fewbits.kernels import PackedMatrix, Scheme

from ._io.gguf_header import Entry, read_header
from ._io.paths import replacing_file
from ._tensor.quantized import QuantizedTensor, matrix_shape, wrap
from ._validation import prefix_errors

__all__ = ["load_file", "save_file"]

_TYPES = gguf.GGMLQuantizationType
_MXFP4 = Scheme.parse("mxfp4")
_BLOCK, _BLOCK_BYTES = gguf.GGML_QUANT_SIZES[_TYPES.MXFP4]
_UNQUANTIZED = {
    _TYPES.F64: torch.float64,
    _TYPES.F32: torch.float32,
    _TYPES.F16: torch.float16,
    _TYPES.BF16: torch.bfloat16,
    _TYPES.I8: torch.int8,
    _TYPES.I16: torch.int16,
    _TYPES.I32: torch.int32,
    _TYPES.I64: torch.int64,
}
_MAX_DIMENSIONS, _MAX_NAME_BYTES = 4, 63  # ggml's limits


def _to_blocks(tensor: QuantizedTensor) -> Tensor:
    """Each block is its scale and 16 bytes, of which byte j holds elements j and j + 16."""
    codes = tensor.packed.codes.cpu().reshape(-1, _BLOCK // 2)
    low, high = torch.stack([codes & 15, codes >> 4], -1).flatten(1).chunk(2, 1)
    blocks = torch.cat([tensor.packed.scales.cpu().reshape(-1, 1), low | high << 4], 1)
    return blocks.view(*tensor.shape[:-1], -1)


def _from_blocks(name: str, data: Tensor) -> QuantizedTensor:
    shape = *data.shape[:-1], data.shape[-1] // _BLOCK_BYTES * _BLOCK
    rows, cols = matrix_shape(shape)
    scales, halves = data.view(-1, _BLOCK_BYTES).split([1, _BLOCK // 2], 1)
    if (scales == 0xFF).any():
        raise ValueError(f"{name!r} has the scale byte 255, which MXFP4 reserves for NaN")
    elements = torch.cat([halves & 15, halves >> 4], 1)
    codes = (elements[:, ::2] | elements[:, 1::2] << 4).view(rows, cols // 2)
    scales = scales.contiguous().view(rows, cols // _BLOCK)
    return wrap(PackedMatrix(_MXFP4, cols, codes, scales), shape, torch.float32)


def _encode(name: str, tensor: Tensor) -> tuple[Tensor, Any]:
    subject = f"save_file: {name!r}"
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise ValueError(f"{subject} is longer than ggml's limit of {_MAX_NAME_BYTES} bytes.")
    if not (1 <= tensor.ndim <= _MAX_DIMENSIONS and tensor.numel()):
        raise ValueError(
            f"{subject} has shape {tuple(tensor.shape)}, but needs 1 to {_MAX_DIMENSIONS} "
            "dimensions and an element."
        )
    if isinstance(tensor, QuantizedTensor):
        if tensor.scheme != _MXFP4:
            raise ValueError(f"{subject} is {tensor.scheme}. Use mxfp4, or call dequantize().")
        if tensor._transposed:
            raise ValueError(f"{subject} has its blocks down its columns. Save its transpose.")
        if tensor.shape[-1] % _BLOCK:
            raise ValueError(f"{subject} has {tensor.shape[-1]} columns, not a multiple of 32.")
        return _to_blocks(tensor), _TYPES.MXFP4
    tensor = tensor.detach().cpu().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.flatten().view(torch.uint8).view(*tensor.shape[:-1], -1), _TYPES.BF16
    if tensor.dtype not in _UNQUANTIZED.values():
        raise ValueError(f"{subject} is {tensor.dtype}, which GGUF cannot store.")
    return tensor, None


def save_file(
    tensors: Mapping[str, Tensor], path: str | os.PathLike[str], *, architecture: str
) -> None:
    """Writes mxfp4 and unquantized tensors, bit for bit, under the names given.

    ``architecture`` becomes ``general.architecture``, the only metadata. A failed save leaves an
    existing file as it was.
    """
    encoded = {name: _encode(name, tensor) for name, tensor in tensors.items()}
    with replacing_file(Path(path)) as temporary:
        writer = gguf.GGUFWriter(temporary, architecture)
        try:
            for name, (data, kind) in encoded.items():
                writer.add_tensor(name, data.numpy(), raw_dtype=kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _decode(file: BinaryIO, entry: Entry) -> Tensor:
    if not entry.nbytes:
        return torch.empty(
            entry.shape, dtype=_UNQUANTIZED.get(entry.kind, torch.float32), device="cpu"
        )
    file.seek(entry.start)
    data = np.fromfile(file, np.uint8, entry.nbytes).reshape(*entry.shape[:-1], -1)
    if entry.kind == _TYPES.MXFP4:
        return _from_blocks(entry.name, torch.from_numpy(data))
    if entry.kind in _UNQUANTIZED:
        return torch.from_numpy(data).view(_UNQUANTIZED[entry.kind]).view(entry.shape)
    try:
        return torch.from_numpy(gguf.dequantize(data, entry.kind))
    except NotImplementedError:
        raise ValueError(f"{entry.name!r} is {entry.kind.name}, which gguf cannot expand") from None


def _fold_scale(entry: Entry, tensors: dict[str, Tensor]) -> None:
    """llama.cpp multiplies ``x.weight`` by ``x.scale``, which has one value or one per expert."""
    name = entry.name.removesuffix(".weight") + ".scale"
    is_expanded = entry.kind not in _UNQUANTIZED and entry.kind != _TYPES.MXFP4
    if not (is_expanded and entry.name.endswith(".weight") and name in tensors):
        return
    weight, scale = tensors[entry.name], tensors[name]
    if scale.numel() == 1 or (weight.ndim == 3 and scale.shape == weight.shape[:1]):
        if not scale.isfinite().all():
            raise ValueError(f"{name!r} is not finite")
        weight *= scale.reshape(-1, *[1] * (weight.ndim - 1))
        # Whoever applies it again, or saves both tensors, still gets the right values.
        tensors[name] = torch.ones_like(scale)
    elif entry.kind == _TYPES.NVFP4:
        raise ValueError(
            f"{name!r} has shape {tuple(scale.shape)}, but needs one value or one for each expert"
        )


def load_file(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """All tensors, on the CPU. MXFP4 ones are float32 QuantizedTensors with the file's codes.

    Unquantized ones keep their dtype, and ggml's other quantized types are expanded to float32.
    An expanded ``x.weight`` is multiplied by its ``x.scale``, which then holds ones. A damaged file
    raises ValueError, but GGUF has no checksum that would reveal altered values.
    """
    subject = f"load_file: {os.fspath(path)!r} is truncated, damaged or unsupported"
    with Path(path).open("rb") as file, prefix_errors(subject):
        entries = read_header(file)
        tensors = {entry.name: _decode(file, entry) for entry in entries}
        for entry in entries:
            _fold_scale(entry, tensors)
        return tensors
