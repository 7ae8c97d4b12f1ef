"""Chooses each weight's scheme within a budget of bits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fewbits.kernels import Scheme
from fewbits.kernels._shared.patterns import NameIndex

from .._calibration.inputs import Calibration, Input, checked_inputs, recorded_inputs
from .._slots import slots_of
from .._tensor.quantize import as_scheme
from .._weights.choices import Choice, Plan, choose_weights
from .._weights.fused import fused_groups
from .knapsack import best_choice
from .sensitivity import sensitivities

DEFAULT_SCHEMES = "nvfp4", "mxfp6", "fp8"


def _units(model: nn.Module, plan: Plan) -> list[list[str]]:
    """The weights that must share a scheme: fused projections, and a layer's stacks of experts."""
    first_name = {slot.name: group[0].name for group, _ in plan.chosen for slot in group}
    stacks: dict[nn.Module, list[str]] = {}
    for (slot, *_), _ in plan.chosen:
        if slot.tensor.ndim == 3:
            stacks.setdefault(slot.module, []).append(slot.name)
    unit_of: dict[str, tuple[str, ...]] = {name: (name,) for name in first_name.values()}
    for names in *fused_groups(model), *stacks.values():
        units = dict.fromkeys(unit_of[first_name[name]] for name in names if name in first_name)
        joined = sum(units, ())
        unit_of |= dict.fromkeys(joined, joined)
    return list(map(list, dict.fromkeys(unit_of.values())))


def _as_patterns(model: nn.Module, schemes: dict[str, str]) -> dict[str, str | None]:
    """A name such as "0.weight" also matches "1.0.weight", which must then come first."""
    index = NameIndex(slot.name for slot in slots_of(model, "choose_schemes") if slot.is_parameter)
    covered = {other for name in schemes for other in index.matching(name) if other != name}
    longest_first = sorted(covered, key=lambda name: (-len(name), name))
    return {name: schemes.get(name) for name in longest_first} | schemes


class Budget:
    """The options of each unit of weights, and their sizes. The model need not have values.

    ``fixed`` maps patterns to the schemes that they must get. With ``input_scales``, each
    matrix also stores a scale for its inputs.
    """

    def __init__(
        self,
        model: nn.Module,
        bits: float,
        schemes: Sequence[str | Scheme],
        skip: str | Iterable[str],
        fixed: Mapping[str, str | Scheme | None] | None = None,
        input_scales: bool = False,
    ) -> None:
        if isinstance(schemes, str | Scheme) or not schemes:
            raise ValueError(f"choose_schemes: schemes must list one or more, not {schemes!r}.")
        if not 0 < bits < math.inf:
            raise ValueError(f"choose_schemes: bits must be a number above 0, not {bits!r}.")
        free = list(dict.fromkeys(map(as_scheme, schemes)))
        plan = choose_weights(model, {**fixed, "*": free[0]} if fixed else free[0], skip, "search")
        if not plan.chosen:
            raise ValueError("choose_schemes: the model has no weight left to quantize.")
        pinned = choose_weights(model, fixed, skip, "search").by_name() if fixed else {}
        self._choices = plan.by_name()
        self._first_names = {slot.name: g[0].name for g, _ in plan.chosen for slot in g}
        self._units = _units(model, plan)
        # For each unit, its options; each option has a scheme for each of the unit's weights.
        self._options: list[list[dict[str, Choice]]] = []
        self._sizes: list[list[int]] = []
        for names in self._units:
            given = {name: pinned[name].scheme for name in names if name in pinned}
            self._options.append(
                options := [
                    {n: self._choices[n]._replace(scheme=given.get(n, scheme)) for n in names}
                    for scheme in [*given.values()][:1] or free
                ]
            )
            self._sizes.append(
                [sum(_nbytes(model, *item, input_scales) for item in o.items()) for o in options]
            )
        self.weights = sum(group[0].tensor.numel() for group, _ in plan.chosen)
        self._nbytes = math.floor(Fraction(str(float(bits))) * self.weights / 8)
        if (least := sum(map(min, self._sizes))) > self._nbytes:
            raise ValueError(
                f"choose_schemes: {bits} bits are too few. With their scales, these schemes take "
                f"at least {math.ceil(8000 * least / self.weights) / 1000} bits for each weight."
            )

    @torch.inference_mode(False)
    def spend(self, model: nn.Module, inputs: list[Input], progress: bool) -> dict[str, str | None]:
        names = [name for unit in self._units for name in unit]
        if empty := [name for name in names if model.get_parameter(name).is_meta]:
            raise ValueError(f"choose_schemes: {empty[0]!r} is on the meta device. Load it first.")
        with tqdm(inputs, "Measuring sensitivity", unit="input", disable=not progress) as bar:
            measured = sensitivities(model, names, bar)

        def loss(name: str, choice: Choice) -> float:
            weight = model.get_parameter(name).detach()
            rounded = choice.quantize("choose_schemes", name, weight).to(torch.float32)
            return measured[name].loss(rounded.dequantize().sub_(weight))

        losses = [[sum(loss(*item) for item in o.items()) for o in unit] for unit in self._options]
        for unit, own in zip(self._units, losses, strict=True):
            if not all(map(math.isfinite, own)):
                raise ValueError(
                    f"choose_schemes: the gradient of {unit[0]!r} is not finite. Check the "
                    "calibration inputs, and use bfloat16 or float32 if float16 overflows."
                )
        picks = zip(self._options, best_choice(self._sizes, losses, self._nbytes), strict=True)
        chosen = {name: c.scheme for options, pick in picks for name, c in options[pick].items()}
        schemes = {name: str(chosen[first]) for name, first in self._first_names.items()}
        return _as_patterns(model, schemes)


def _nbytes(model: nn.Module, name: str, choice: Choice, input_scales: bool) -> int:
    shape_only: Tensor = torch.empty_like(model.get_parameter(name), device="meta")
    extra = torch.float32.itemsize * math.prod(shape_only.shape[:-2]) * input_scales
    return choice.quantize("choose_schemes", name, shape_only).nbytes + extra


def choose_schemes(
    model: nn.Module,
    calibration: Calibration,
    *,
    bits: float,
    schemes: Sequence[str | Scheme] = DEFAULT_SCHEMES,
    skip: str | Iterable[str] = (),
    progress: bool = True,
) -> dict[str, str | None]:
    """A scheme for each weight that ``quantize_model`` takes, as a mapping to give to it.

    These weights then take at most ``bits`` each on average, scales included, and the bits go
    where they lower the KL divergence on ``calibration`` most. A budget that is too small raises
    ValueError. Projections that engines fuse get one scheme. The model is not changed. A weight
    maps to None only if it is left alone and another's name would match it.
    """
    budget = Budget(model, bits, schemes, skip if isinstance(skip, str) else list(skip))
    inputs = checked_inputs(calibration, "choose_schemes")
    if callable(inputs) and not (inputs := recorded_inputs(inputs, model)):
        raise ValueError("choose_schemes: the calibration function never called the model itself.")
    return budget.spend(model, inputs, progress)
