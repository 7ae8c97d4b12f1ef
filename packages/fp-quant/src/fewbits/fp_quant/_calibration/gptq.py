"""Improves a model's round-to-nearest weights with the Hessians of their inputs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fewbits.kernels import E2M1, E4M3, PackedMatrix, Scheme

from .._internals import own_parameters
from .._slots import Slot
from .._tensor.quantized import QuantizedTensor
from .hessians import Hessian
from .inputs import Input, Runner, evaluating
from .passes import Passes
from .solver import can_search, refine, searches_late
from .streams import Substitute
from .watcher import Reader

LOOKED_UP = "an embedding, which is only looked up"
_NO_TOKEN, _ONLY_ZEROS, _OVERFLOW = "saw no token", "saw only zeros", "would overflow its dtype"
# Below this, GPTQ does worse than rounding on other tokens, unless a late search for scales helps.
_FEWEST_TOKENS, _FEW_TOKENS = 64, "saw too few tokens"


class _Target(NamedTuple):
    """A weight as [experts, outputs, inputs], and the same weight rounded to nearest."""

    stack: Tensor
    packed: PackedMatrix

    def part(self, expert: int) -> tuple[Tensor, PackedMatrix]:
        rows = self.stack.shape[1]
        return self.stack[expert], self.packed.slice_rows(expert * rows, (expert + 1) * rows)


def _apply(hessian: Hessian, targets: dict[str, _Target], search: bool) -> dict[Reader, str | None]:
    """For each reader, None or why it stays rounded to nearest."""
    if not hessian.matrix.diagonal().any():
        return dict.fromkeys(hessian.readers, _ONLY_ZEROS)
    by_scheme: dict[Scheme, list[Reader]] = {}
    outcomes: dict[Reader, str | None] = {}
    for reader in hessian.readers:
        stack, rounded = targets[reader.name]
        is_rare = hessian.tokens < _FEWEST_TOKENS and (len(stack) > 1 or "expert" in reader.name)
        if is_rare and not searches_late(rounded.scheme, search):
            outcomes[reader] = _FEW_TOKENS
        else:
            by_scheme.setdefault(rounded.scheme, []).append(reader)
    for scheme, readers in by_scheme.items():
        matrices, packed = zip(*(targets[name].part(i) for name, i in readers), strict=True)
        known = hessian.shortfalls
        shortfall = torch.cat([known[name] for name, _ in readers], 1) if known else None
        # By the whole stack's scheme: a slice that cuts a tall block holds a copy of its scales.
        done = refine(matrices, packed, hessian, search and can_search(scheme), shortfall)
        outcomes |= {r: None if ok else _OVERFLOW for r, ok in zip(readers, done, strict=True)}
    return outcomes


def _substitute(
    weights: dict[str, tuple[list[Slot], QuantizedTensor]], solved: set[str]
) -> Substitute:
    values: dict[str, nn.Parameter] = {}

    @contextmanager
    def substituted() -> Iterator[None]:
        with ExitStack() as stack:
            for name in weights.keys() & solved:
                group, quantized = weights[name]
                if name not in values:
                    values[name] = nn.Parameter(quantized.dequantize().to(group[0].tensor), False)
                for slot in group:
                    table = own_parameters(slot.module)
                    stack.callback(table.__setitem__, slot.attribute, table[slot.attribute])
                    table[slot.attribute] = values[name]
            yield

    return substituted


def _summary(outcomes: list[str | None]) -> str:
    if len(set(outcomes)) == 1:
        return outcomes[0] or ""
    reasons = [(expert, reason) for expert, reason in enumerate(outcomes) if reason]
    return "; ".join(f"expert {expert} {reason}" for expert, reason in reasons)


def _set_input_scales(weights: dict[str, QuantizedTensor], maxima: dict[str, float]) -> None:
    """nvfp4 activations get a global scale that just holds the largest input that was seen.

    A stack has one for all its experts, as in vLLM. A layer that saw nothing, such as a rare
    expert, takes the largest input of its namesakes.
    """
    families: dict[str, float] = {}
    for name, amax in maxima.items():
        family = re.sub(r"\d+", "", name)
        families[family] = max(families.get(family, 0.0), amax)
    for name, weight in weights.items():
        amax = maxima.get(name) or families.get(re.sub(r"\d+", "", name), 0.0)
        if weight.activations == "nvfp4" and amax:
            scale = E2M1.max * E4M3.max / torch.tensor(amax, dtype=torch.float32)
            weight._set_input_scale(scale.nan_to_num().to(weight.device))


def calibrate(
    model: nn.Module,
    rounded: list[tuple[list[Slot], QuantizedTensor]],
    inputs: list[Input] | Runner,
    search: bool,
    progress: bool,
) -> dict[str, str]:
    """Rewrites the rounded weight of each group of tied slots, and says which were left and why.

    The model is left as it was. A weight with nvfp4 activations also gets its ``input_scale``.
    """
    weights, targets, left = {}, {}, {}
    for group, quantized in rounded:
        name, weight = group[0].name, group[0].tensor.detach()
        if all(isinstance(slot.module, nn.Embedding) for slot in group):
            left[name] = LOOKED_UP
        else:
            weights[name] = weight = weight.mT if quantized._transposed else weight
            targets[name] = _Target(weight if weight.ndim == 3 else weight[None], quantized.packed)
    if not targets:
        return left
    outcomes: dict[Reader, str | None] = {}
    maxima: dict[str, float] = {}
    by_name, solved = {group[0].name: (group, weight) for group, weight in rounded}, set[str]()

    def use(names: list[str], hessians: Iterable[Hessian]) -> None:
        for hessian in hessians:
            outcomes.update(_apply(hessian, targets, search))
            maxima.update({n: max(maxima.get(n, 0.0), hessian.amax) for n, _ in hessian.readers})
        solved.update(names)
        bar.update(len(names))

    def substitute(names: list[str]) -> Substitute:
        return _substitute({name: by_name[name] for name in names}, solved)

    bar = tqdm(total=len(targets), desc="Calibrating", unit="layer", disable=not progress)
    with bar, evaluating(model):
        if callable(inputs):
            Passes(model, weights, []).run_with(inputs, use)
        else:
            Passes(model, weights, inputs).run(use, substitute)
    _set_input_scales({group[0].name: weight for group, weight in rounded}, maxima)
    summaries = {
        name: _summary([outcomes.get(Reader(name, i), _NO_TOKEN) for i in range(len(stack))])
        for name, (stack, _) in targets.items()
    }
    return left | {name: summary for name, summary in summaries.items() if summary}
