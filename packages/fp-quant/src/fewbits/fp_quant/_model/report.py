"""What quantize_model did."""

from __future__ import annotations

from dataclasses import dataclass, field

from fewbits.kernels import Scheme
from fewbits.kernels._shared.tables import format_table


@dataclass(frozen=True)
class LayerReport:
    """One quantized weight. ``error`` is the norm of its error over its own norm."""

    name: str
    shape: tuple[int, ...]
    scheme: Scheme
    original_nbytes: int
    packed_nbytes: int
    error: float


def in_units(nbytes: int) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table. ``skipped`` maps each weight that was left alone to the reason.

    ``uncalibrated`` does so for weights that were rounded to nearest in spite of ``calibration``.
    """

    layers: tuple[LayerReport, ...]
    skipped: dict[str, str]
    uncalibrated: dict[str, str] = field(default_factory=dict)

    @property
    def original_nbytes(self) -> int:
        """The size of the quantized layers before quantizing."""
        return sum(layer.original_nbytes for layer in self.layers)

    @property
    def packed_nbytes(self) -> int:
        return sum(layer.packed_nbytes for layer in self.layers)

    def __repr__(self) -> str:
        rows = [["weight", "shape", "scheme", "before", "after", "error"]]
        for layer in self.layers:
            sizes = in_units(layer.original_nbytes), in_units(layer.packed_nbytes)
            shape = "x".join(map(str, layer.shape))
            rows.append([layer.name, shape, str(layer.scheme), *sizes, f"{layer.error:.2%}"])
        totals = in_units(self.original_nbytes), in_units(self.packed_nbytes)
        rows.append(["total", "", "", *totals, ""])
        lines = [format_table(rows, align_right=True)]
        lines += [f"left alone: {name}: {reason}" for name, reason in self.skipped.items()]
        lines += [f"not calibrated: {name}: {why}" for name, why in self.uncalibrated.items()]
        return "\n".join(lines)
