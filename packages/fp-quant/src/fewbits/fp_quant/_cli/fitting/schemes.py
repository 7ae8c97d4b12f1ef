"""convert --bits: chooses the schemes, saves the choice and describes it."""

from __future__ import annotations

import argparse
import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path

from ..._quality.budget import DEFAULT_SCHEMES, Budget
from ..data.windows import WINDOWS
from .samples import Samples

FILE = "schemes.json"
_LAYER = re.compile(r"(?<![^.])\d+(?![^.])")


def choose(samples: Samples, options: argparse.Namespace, draft: Path) -> dict[str, str | None]:
    """Plain ``--scheme`` options are the candidates, and those with a pattern are obeyed."""
    source, rules = samples.source, options.scheme or ()
    if source.checkpoint.method is not None:
        raise ValueError(f"{source.name!r} is quantized already. --bits needs the original.")
    free = [scheme for pattern, scheme in rules if pattern == "*"] or DEFAULT_SCHEMES
    fixed = {pattern: scheme for pattern, scheme in rules if pattern != "*"}
    has_input_scales = options.activations == "nvfp4"
    # On the empty model, so that a budget that is too small costs no work.
    budget = Budget(source.skeleton, options.bits, free, options.skip, fixed, has_input_scales)
    inputs = samples.calibration()[:WINDOWS]
    choice = budget.spend(samples.model, inputs, not options.quiet)
    (draft / FILE).write_text(json.dumps(choice, indent=2) + "\n", "utf-8")
    return choice


def _ranges(numbers: list[int]) -> str:
    runs = itertools.groupby(enumerate(numbers), lambda item: item[1] - item[0])
    ends = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ends)


def describe(choice: Mapping[str, str | None], out: Path) -> str:
    """One line for each kind of layer and scheme."""
    layers: dict[tuple[str, str], list[int]] = {}
    for name, scheme in choice.items():
        numbers = layers.setdefault((_LAYER.sub("{}", name, count=1), str(scheme)), [])
        numbers += map(int, _LAYER.findall(name)[:1])
    lines = [
        f"  {scheme:<10} {name.replace('{}', f'{{{_ranges(sorted(numbers))}}}')}"
        for (name, scheme), numbers in sorted(layers.items())
    ]
    advice = f"The choice is in {str(out / FILE)!r}. To change it, edit it and pass --scheme-file."
    return "\n".join([advice, *lines])
