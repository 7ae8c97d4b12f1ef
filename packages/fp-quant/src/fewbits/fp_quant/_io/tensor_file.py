"""Reads and writes the checkpoint file that docs/file-format.md specifies."""

from __future__ import annotations

import functools
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fewbits.kernels import Scheme

from .._tensor.quantized import (
    LOGICAL_DTYPES,
    PARTS,
    QuantizedTensor,
    assemble,
    matrix_shape,
    swap_last,
)
from .._validation import check_version, is_shape, name_of, parse_object, prefix_errors
from .paths import exists, is_file, replacing_file

VERSION = 2
_KEY = "fewbits.fp_quant"
SUFFIXES = ("", ".scales", ".global_scale", ".input_scale")
_VERSION_1_LAYOUT = {"scheme", "shape", "dtype", "transposed"}
_FIELDS = {"quantized": dict, "aliases": dict, "non_persistent": list, "sha256": str}
# As safetensors spells the dtypes of under a byte, which it cannot hand to torch.
_SUB_BYTE_DTYPES = "F4", "F6_E2M3", "F6_E3M2"
_DTYPES = {name_of(dtype): dtype for dtype in LOGICAL_DTYPES}


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    # Further names of tied tensors, each mapped to the name that is stored.
    aliases: dict[str, str]
    # Buffers that are no part of the state dict, which a model need not have.
    non_persistent: list[str]


def canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _bytes(tensor: Tensor) -> Tensor:
    if not tensor.numel():
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return tensor.reshape(-1).view(torch.uint8)


def checksum(manifest: dict[str, Any], entries: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(canonical(manifest).encode())
    for name, tensor in sorted(entries.items()):
        digest.update(canonical([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(_bytes(tensor).numpy().data)
    return digest.hexdigest()


def packed_entries(tensor: QuantizedTensor) -> dict[str, Tensor]:
    """The bytes of each part, by the suffix of its name."""
    parts = zip(SUFFIXES, (getattr(tensor, name) for name in PARTS), strict=True)
    return {suffix: _bytes(part) for suffix, part in parts if part is not None}


def entries_of(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Ordinary contiguous CPU tensors that share no memory, as safetensors requires."""
    entries, storages = {}, set()
    for name, tensor in tensors.items():
        parts = packed_entries(tensor) if isinstance(tensor, QuantizedTensor) else {"": tensor}
        for suffix, part in parts.items():
            part = part.detach().cpu().resolve_conj().resolve_neg()
            storage = part.untyped_storage().data_ptr()
            if storage in storages or not part.is_contiguous() or part.numel() == 1:
                part = part.clone(memory_format=torch.contiguous_format)
            storages.add(storage)
            entries[name + suffix] = part
    return entries


def layouts_of(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """What the bytes of each quantized tensor mean."""
    return {
        name: {
            "scheme": tensor.scheme._spec,
            "shape": list(tensor.shape),
            "dtype": name_of(tensor.dtype),
            "transposed": tensor._transposed,
            **tensor._extras(),
        }
        for name, tensor in tensors.items()
        if isinstance(tensor, QuantizedTensor)
    }


def version_for(layouts: dict[str, Any]) -> int:
    """The oldest that can hold them, so that an older release reads all that it would get right."""
    return 1 if all(layout.keys() == _VERSION_1_LAYOUT for layout in layouts.values()) else 2


def write(path: Path, contents: Contents) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"save: {str(path)!r} is a folder. Give the name of a file.")
    if not exists(path.parent):
        raise FileNotFoundError(f"save: the folder {str(path.parent)!r} does not exist.")
    layouts = layouts_of(contents.tensors)
    manifest: dict[str, Any] = {
        "version": version_for(layouts),
        "quantized": layouts,
        "aliases": contents.aliases,
        "non_persistent": contents.non_persistent,
    }
    entries = entries_of(contents.tensors)
    manifest["sha256"] = checksum(manifest, entries)
    with replacing_file(path) as temporary:
        try:
            # One key only: safetensors writes several in a random order.
            save_file(entries, temporary, {_KEY: canonical(manifest)})
        except SafetensorError as error:
            raise OSError(f"save: could not write {str(path)!r}: {error}") from error


def _read_entry(file: Any, name: str) -> Tensor:
    try:
        entry: Tensor = file.get_tensor(name)
    except SafetensorError as error:
        raise ValueError(f"{name!r} is truncated or damaged ({error})") from None
    # For the kernels: torch's memory starts on a cache line, and safetensors' may not.
    return entry.clone() if entry.dtype == torch.uint8 else entry


def open_entries(path: Path) -> tuple[dict[str, str], dict[str, Callable[[], Tensor]]]:
    """A safetensors file's metadata, and for each entry a function that reads it."""
    path.open("rb").close()  # safetensors reports every failure to open as a missing file
    try:
        # Not mapped: its pages would stay in the process, and change or vanish with the file.
        file = safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(
            f"{path.name!r} is truncated, damaged or not a safetensors file ({error})"
        ) from None
    for name in file.offset_keys():
        header = file.get_slice(name)
        if header.get_dtype() in _SUB_BYTE_DTYPES or not is_shape(header.get_shape()):
            form = f"{header.get_dtype()} of shape {header.get_shape()!r:.80}"
            raise ValueError(f"{name!r} is {form}, which cannot be read")
    readers = {name: functools.partial(_read_entry, file, name) for name in file.offset_keys()}
    return file.metadata() or {}, dict(readers)


def _parse_manifest(metadata: dict[str, str]) -> dict[str, Any]:
    if _KEY not in metadata:
        raise ValueError(
            "it was not written by fewbits. Load its weights as usual, then call quantize_model()"
        )
    manifest = parse_object(metadata[_KEY], "its manifest")
    check_version(manifest.get("version"), VERSION)
    for field, kind in _FIELDS.items():
        if not isinstance(manifest.get(field), kind):
            raise ValueError(f"its manifest is damaged (no {field})")
    names = [*manifest["aliases"].values(), *manifest["non_persistent"]]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("its manifest is damaged (bad names)")
    return manifest


def take_quantized(name: str, layout: Any, entries: dict[str, Tensor]) -> QuantizedTensor:
    match layout:
        case {
            "scheme": str(spec),
            "shape": list(shape),
            "dtype": str(dtype),
            "transposed": bool(swap),
        } if dtype in _DTYPES and is_shape(shape) and len(shape) >= 2 * swap:
            scheme, size = Scheme.parse(spec), matrix_shape(swap_last(shape, swap))
        case _:
            raise ValueError(f"its manifest is damaged (the layout of {name!r})")
    shapes = {
        ".global_scale": layout.get("global_scale_shape", [] if scheme.has_global_scale else None),
        ".input_scale": layout.get("input_scale_shape"),
    }
    forms: dict[str, tuple[Sequence[int], torch.dtype]] = {
        "": (scheme.codes_shape(*size), torch.uint8),
        ".scales": (scheme.scales_shape(*size), scheme.scale_dtype),
        **{suffix: (sizes, torch.float32) for suffix, sizes in shapes.items() if sizes is not None},
    }
    has_shapes = all(sizes is None or is_shape(sizes) for sizes in shapes.values())
    if not has_shapes or (".global_scale" in forms) != scheme.has_global_scale:
        raise ValueError(f"its manifest is damaged (the layout of {name!r})")
    parts = []
    for suffix, (part_shape, part_dtype) in forms.items():
        flat, nbytes = entries.pop(name + suffix, None), math.prod(part_shape) * part_dtype.itemsize
        if flat is None or (flat.dtype, flat.shape) != (torch.uint8, (nbytes,)):
            raise ValueError(f"{name + suffix!r} is missing or is not {nbytes} bytes")
        parts.append((flat.view(part_dtype) if nbytes else flat.to(part_dtype)).view(part_shape))
    return assemble(spec, shape, _DTYPES[dtype], swap, parts, layout.get("activations"))


def read(path: Path) -> Contents:
    """The verified contents, on the CPU. Raises ValueError for any fault in the file."""
    if path.is_dir():
        raise IsADirectoryError(
            f"load: {str(path)!r} is a folder. Give the file that save() wrote."
        )
    if not is_file(path):
        raise FileNotFoundError(f"load: there is no file {str(path)!r}.")
    with prefix_errors(f"load: cannot use {str(path)!r}"), torch.device("cpu"):
        metadata, readers = open_entries(path)
        manifest = _parse_manifest(metadata)
        entries = {name: read_entry() for name, read_entry in readers.items()}
        if manifest.pop("sha256") != checksum(manifest, entries):
            raise ValueError(
                "its checksum does not match, so it was altered or damaged after it was saved"
            )
        for name, layout in manifest["quantized"].items():
            entries[name] = take_quantized(name, layout, entries)
        for alias, name in manifest["aliases"].items():
            if name not in entries or alias in entries:
                raise ValueError(f"its alias {alias!r} is damaged")
        return Contents(entries, manifest["aliases"], manifest["non_persistent"])
