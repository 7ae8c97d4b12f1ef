"""Records the scales of a run's casts, and how many values saturate or underflow."""

from __future__ import annotations

import os

import torch
from torch import Tensor, nn

from fewbits.kernels._shared.tables import format_table

from .._linear.state import ROLES, LayerHealth
from .convert import layers_of, require_module

_MEASURES = "scale", "saturated", "flushed"
_AXIS_LABELS = "log2 scale", "% saturated", "% flushed to zero"
_HEADINGS = "Layer", "Operand", "Calls", "Scale", "Range", "Saturated", "Worst", "Flushed", "Worst"
_LARGEST_LEGEND = 12


class HealthMonitor:
    """Records each cast of the model's training calls, until ``close()`` or the end of a ``with``.

    It keeps the last ``length`` samples of each operand, and sees only this rank's values.
    """

    def __init__(self, model: nn.Module, *, length: int = 1000) -> None:
        require_module("HealthMonitor", model)
        self._layers = layers_of(model)
        if not self._layers:
            raise ValueError(
                "HealthMonitor: the model has no FP8 layer. Call convert(model) first."
            )
        if type(length) is not int or length < 1:
            raise ValueError(f"HealthMonitor: length must be a positive int, not {length!r}.")
        if any(layer._monitor is not None for layer in self._layers.values()):
            raise RuntimeError("HealthMonitor: the model already has a monitor. Close it first.")
        self._health = {name: LayerHealth(length) for name in self._layers}
        for name, layer in self._layers.items():
            layer._monitor = self._health[name]

    def close(self) -> None:
        for layer in self._layers.values():
            vars(layer).pop("_monitor", None)
        self._layers = {}

    def __enter__(self) -> HealthMonitor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def history(self) -> dict[tuple[str, str], dict[str, Tensor]]:
        """For each layer and operand: ``scale``, ``saturated`` and ``flushed``, one value a call.

        The scale is the smallest among the blocks. The others are shares of all elements.
        """
        return {
            (name, role): dict(zip(_MEASURES, torch.stack(list(samples)).cpu().T, strict=True))
            for name, health in self._health.items()
            for role, samples in health.samples.items()
            if samples
        }

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [_HEADINGS]
        for (name, role), measures in self.history().items():
            powers = measures["scale"].log2()
            scales = f"2^{powers[-1]:.0f}", f"2^{powers.min():.0f} to 2^{powers.max():.0f}"
            shares = [
                f"{f(measures[m]):.3%}" for m in _MEASURES[1:] for f in (torch.mean, torch.max)
            ]
            rows.append((name or "(model)", role, str(len(powers)), *scales, *shares))
        return format_table(rows)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws each measure of each operand over the calls, with a line for each layer."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError(
                "HealthMonitor.plot needs matplotlib: install the plot extra."
            ) from error
        figure = Figure(figsize=(12, 8), layout="constrained")
        grid = figure.subplots(len(_MEASURES), len(ROLES), sharex=True)
        colours, lines = {name: f"C{i}" for i, name in enumerate(self._health)}, {}
        for (name, role), measures in self.history().items():
            for axes, measure in zip(grid[:, ROLES.index(role)], _MEASURES, strict=True):
                values = measures[measure].log2() if measure == "scale" else 100 * measures[measure]
                (lines[name],) = axes.plot(values.tolist(), color=colours[name], linewidth=1)
        for column, role in zip(grid.T, ROLES, strict=True):
            column[0].set_title(role)
            column[-1].set_xlabel("call")
        for row, label in zip(grid, _AXIS_LABELS, strict=True):
            row[0].set_ylabel(label)
        if 0 < len(lines) <= _LARGEST_LEGEND:
            labels = [f" {name}" for name in lines]
            legend = figure.legend(lines.values(), labels, loc="outside right upper")
            for text in legend.get_texts():
                text.set_parse_math(False)
        figure.savefig(path)
