"""fewbits-quant inspect."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from .._io import tensor_file
from .._io.folder import files
from .._io.folder.reader import Checkpoint, check_settings
from .._model.report import in_units
from .._tensor.quantized import QuantizedTensor
from .._validation import name_of
from .output import Result, table


def _describe(name: str, tensor: Tensor) -> dict[str, Any]:
    return {
        "name": name,
        "shape": list(tensor.shape),
        "dtype": name_of(tensor.dtype),
        "scheme": str(tensor.scheme) if isinstance(tensor, QuantizedTensor) else None,
        "activations": tensor.activations if isinstance(tensor, QuantizedTensor) else None,
        "values": tensor.numel(),
        "bytes": tensor.nbytes,
    }


def _row(name: str, shape: str, kind: str, values: int, size: int) -> list[str]:
    return [name, shape, kind, in_units(size), f"{8 * size / values:.2f}" if values else ""]


def run(options: argparse.Namespace) -> Result:
    notes: list[str] = []
    if Path(options.model).is_file() and Path(options.model).suffix.lower() == ".gguf":
        from ..gguf import load_file

        tensors = [_describe(*item) for item in load_file(options.model).items()]
        format, verified = "gguf", False
    elif Path(options.model).is_file():
        tensors = [
            _describe(*item) for item in tensor_file.read(Path(options.model)).tensors.items()
        ]
        format, verified = "fewbits", True
    else:
        folder = files.locate(options.model, options.allow_pickle, check_settings)
        checkpoint = Checkpoint.of_folder(folder, options.allow_pickle)
        with tqdm(checkpoint.parts, "Reading", unit="tensor", disable=options.quiet) as names:
            tensors = [_describe(name, checkpoint.read(name)) for name in names]
        format, verified = checkpoint.method or "unquantized", checkpoint.manifest is not None
        notes = checkpoint.notes
    tensors.sort(
        key=lambda tensor: [part.zfill(9 * part.isdigit()) for part in tensor["name"].split(".")]
    )
    values, size = (sum(tensor[field] for tensor in tensors) for field in ("values", "bytes"))
    rows = [["tensor", "shape", "stored as", "size", "bits"]]
    for each in tensors:
        shape, kind = "x".join(map(str, each["shape"])), each["scheme"] or each["dtype"]
        kind += f", {each['activations']} inputs" if each["activations"] else ""
        rows.append(_row(each["name"], shape, kind, each["values"], each["bytes"]))
    rows.append(_row("total", "", "", values, size))
    verdict = "All checksums match." if verified else "It has no checksums to verify."
    return Result(
        {
            "format": format,
            "checksums_verified": verified,
            "bytes": size,
            "tensors": tensors,
            "unused": notes,
        },
        f"{table(rows)}\nFormat: {format}. {verdict}",
    )
