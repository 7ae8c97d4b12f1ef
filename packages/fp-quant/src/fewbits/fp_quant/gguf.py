"""Reads and writes the tensors of GGUF files, keeping FP4 packed. Needs the ``gguf`` extra."""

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
_SCHEMES = {_TYPES.MXFP4: Scheme.parse("mxfp4"), _TYPES.NVFP4: Scheme.parse("nvfp4")}
_KINDS = {scheme: kind for kind, scheme in _SCHEMES.items()}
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
    """A ggml block is its scales, then their runs of n bytes. Byte j holds elements j and j + n."""
    width, per_block = tensor.scheme._sides[1], gguf.GGML_QUANT_SIZES[_KINDS[tensor.scheme]][0]
    codes = tensor.packed.codes.cpu().reshape(-1, width // 2)
    low, high = torch.stack([codes & 15, codes >> 4], -1).flatten(1).chunk(2, 1)
    scales = tensor.packed.scales.cpu().reshape(-1, per_block // width)
    blocks = torch.cat([scales, (low | high << 4).view(len(scales), -1)], 1)
    return blocks.view(*tensor.shape[:-1], -1)


def _from_blocks(entry: Entry, data: Tensor) -> QuantizedTensor:
    scheme, (rows, cols) = _SCHEMES[entry.kind], matrix_shape(entry.shape)
    width, (per_block, nbytes) = scheme._sides[1], gguf.GGML_QUANT_SIZES[entry.kind]
    scales, runs = data.view(-1, nbytes).split([per_block // width, per_block // 2], 1)
    if (scales == 0xFF).any():
        raise ValueError(f"{entry.name!r} has the scale byte 255, which stands for NaN")
    runs = runs.reshape(-1, width // 2)
    elements = torch.cat([runs & 15, runs >> 4], 1)
    codes = (elements[:, ::2] | elements[:, 1::2] << 4).view(rows, cols // 2)
    scales, divisor = scales.contiguous().view(rows, cols // width), None
    if scheme.has_global_scale:  # ggml ignores the sign bit, and reads E4M3's NaN as zero
        scales, divisor = (scales & 0x7F) % 0x7F, torch.ones((), dtype=torch.float32, device="cpu")
    return wrap(PackedMatrix(scheme, cols, codes, scales, divisor), entry.shape, torch.float32)


def _scale_name(name: str) -> str | None:
    """llama.cpp multiplies ``x.weight`` by ``x.scale``, which has one value or one per expert."""
    return name.removesuffix(".weight") + ".scale" if name.endswith(".weight") else None


def _with_global_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    result = dict(tensors)
    for name, tensor in tensors.items():
        divisor = tensor.packed.global_scale if isinstance(tensor, QuantizedTensor) else None
        if divisor is None or (divisor == 1).all():
            continue
        experts, scale_name = len(tensor) if tensor.ndim == 3 else 1, _scale_name(name)
        if scale_name is None or divisor.numel() not in (1, experts):
            raise ValueError(
                f"save_file: {name!r} has global scales, which GGUF holds only for a name that "
                "ends in '.weight', and only one for each expert. Rename or dequantize it."
            )
        factor = tensors[scale_name].cpu().flatten() if scale_name in tensors else 1
        result[scale_name] = factor / divisor.cpu().expand(experts)
    return result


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
        if tensor.scheme not in _KINDS:
            raise ValueError(f"{subject} is {tensor.scheme}. Use mxfp4 or nvfp4, or dequantize it.")
        if tensor.activations:
            raise ValueError(
                f"{subject} rounds its inputs to {tensor.activations}, which GGUF cannot say. Call "
                "set_activations(model, None) first."
            )
        if tensor._transposed:
            raise ValueError(f"{subject} has its blocks down its columns. Save its transpose.")
        kind, cols = _KINDS[tensor.scheme], tensor.shape[-1]
        if cols % (block := gguf.GGML_QUANT_SIZES[kind][0]):
            raise ValueError(
                f"{subject} is {tensor.scheme} with {cols} columns, not a multiple of {block}."
            )
        return _to_blocks(tensor), kind
    tensor = tensor.detach().cpu().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.flatten().view(torch.uint8).view(*tensor.shape[:-1], -1), _TYPES.BF16
    if tensor.dtype not in _UNQUANTIZED.values():
        raise ValueError(f"{subject} is {tensor.dtype}, which GGUF cannot store.")
    return tensor, None


def save_file(
    tensors: Mapping[str, Tensor], path: str | os.PathLike[str], *, architecture: str
) -> None:
    """Writes mxfp4, nvfp4 and unquantized tensors, bit for bit, under the names given.

    The reciprocal of the global scale of ``x.weight`` goes into ``x.scale``. ``architecture``
    becomes ``general.architecture``, the only metadata. A failed save leaves an existing file as
    it was.
    """
    encoded = {name: _encode(name, each) for name, each in _with_global_scales(tensors).items()}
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
    if entry.kind in _SCHEMES:
        return _from_blocks(entry, torch.from_numpy(data))
    if entry.kind in _UNQUANTIZED:
        return torch.from_numpy(data).view(_UNQUANTIZED[entry.kind]).view(entry.shape)
    try:
        return torch.from_numpy(gguf.dequantize(data, entry.kind))
    except NotImplementedError:
        raise ValueError(f"{entry.name!r} is {entry.kind.name}, which gguf cannot expand") from None


def _scaled(weight: Tensor, scale: Tensor) -> Tensor:
    divisor = scale.float().reciprocal().squeeze()
    if isinstance(weight, QuantizedTensor) and ((divisor > 0) & divisor.isfinite()).all():
        return wrap(weight.packed._replace(global_scale=divisor), weight.shape, weight.dtype)
    return (weight * scale.reshape(-1, *[1] * (weight.ndim - 1))).to(weight.dtype)


def _fold_scale(entry: Entry, tensors: dict[str, Tensor]) -> None:
    name = _scale_name(entry.name)
    if entry.kind in (*_UNQUANTIZED, _TYPES.MXFP4) or name is None or name not in tensors:
        return
    weight, scale = tensors[entry.name], tensors[name]
    if scale.numel() == 1 or (weight.ndim == 3 and scale.shape == weight.shape[:1]):
        if not scale.isfinite().all():
            raise ValueError(f"{name!r} is not finite")
        tensors[entry.name] = _scaled(weight, scale)
        # Whoever applies it again, or saves both tensors, still gets the right values.
        tensors[name] = torch.ones_like(scale)
    elif entry.kind == _TYPES.NVFP4:
        raise ValueError(
            f"{name!r} has shape {tuple(scale.shape)}, but needs one value or one for each expert"
        )


def load_file(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """All tensors, on the CPU. FP4 ones are float32 QuantizedTensors with the file's codes.

    Unquantized ones keep their dtype, and ggml's other quantized types are expanded to float32.
    An NVFP4 or expanded ``x.weight`` is multiplied by its ``x.scale``, which then holds ones. A
    damaged file raises ValueError, but GGUF has no checksum that would reveal altered values.
    """
    subject = f"load_file: {os.fspath(path)!r} is truncated, damaged or unsupported"
    with Path(path).open("rb") as file, prefix_errors(subject):
        entries = read_header(file)
        tensors = {entry.name: _decode(file, entry) for entry in entries}
        for entry in entries:
            _fold_scale(entry, tensors)
        return tensors
