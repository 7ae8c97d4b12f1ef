"""MS-AMP's optimization levels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .. import _internals
from .._distributed.all_gather import gather_in_fp8, sharded_weights
from .._distributed.all_reduce import fp8_allreduce_hook
from .._linear.recipes import RECIPES
from .._optim.adamw import AdamW
from .._optim.state import FORMAT_VERSION, adopt
from .convert import M, convert, layers_of, require_module
from .selection import Recipes, Skip, assigned_recipes, obstacles, skipped_modules

_LEVELS = "O1", "O2", "O3"


def initialize(
    model: M,
    optimizer: Optimizer | None = None,
    opt_level: str = "O1",
    *,
    recipe: Recipes | None = None,
    skip: Skip = (),
) -> tuple[M, Optimizer]:
    """Changes both in place, so that parameter groups, schedulers and hooks carry on.

    O1 converts the model, and gives DDP the FP8 all-reduce. O2 also turns torch's Adam or AdamW
    into ours. O3 also has FSDP2 gather the weights of FP8 layers in FP8. Without ``recipe``, a
    converted model is left as it is and any other gets ``delayed``. Without an optimizer, an AdamW
    is made.
    """
    require_module("initialize", model)
    if opt_level not in _LEVELS:
        raise ValueError(f"initialize: opt_level must be 'O1', 'O2' or 'O3', not {opt_level!r}.")
    if optimizer is None:
        optimizer = torch.optim.AdamW(model.parameters())
    elif not isinstance(optimizer, Optimizer):
        raise TypeError(f"initialize: optimizer must be torch's, not {type(optimizer).__name__}.")
    if isinstance(skip, Iterator):  # it is read twice
        skip = list(skip)
    layers: set[nn.Module] = set(layers_of(model).values())
    converts = recipe is not None or not layers
    recipe = "delayed" if recipe is None else recipe
    if converts:
        left_out = skipped_modules(model, skip) | set(obstacles(model))
        assigned = assigned_recipes(model, recipe)
        layers -= assigned.keys() - left_out
        layers |= {layer for layer, name in assigned.items() if name} - left_out
    elif skip:
        raise ValueError("initialize: the model is converted already, so skip= would do nothing.")
    swaps = opt_level != "O1" and not isinstance(optimizer, AdamW)
    adopted = _adopted(optimizer, opt_level) if swaps else None
    sharded = sharded_weights(model, layers) if opt_level == "O3" else []
    if converts:
        convert(model, recipe, skip=skip)
    send_gradients_in_fp8(model)
    gather_in_fp8(sharded, {m for m in layers_of(model).values() if RECIPES[m.recipe].is_fp4})
    if adopted is not None:
        switch_optimizer(optimizer, AdamW, adopted)
    return model, optimizer


def send_gradients_in_fp8(model: object) -> None:
    """For DDP, unless it has a hook of its own."""
    if isinstance(model, DistributedDataParallel) and not _internals.has_comm_hook(model):
        model.register_comm_hook(model.process_group, fp8_allreduce_hook)


def _adopted(optimizer: Optimizer, level: str) -> dict[str, Any]:
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        raise TypeError(
            f"initialize: {level} stores Adam's moments in low precision, so it needs "
            f"torch.optim.Adam or AdamW, not {type(optimizer).__name__}. Use O1."
        )
    return adopt(optimizer.param_groups, optimizer.state, seed=0)


def switch_optimizer(optimizer: Optimizer, kind: type[AdamW], adopted: dict[str, Any]) -> None:
    _internals.change_optimizer_class(optimizer, kind)
    optimizer.defaults.update(seed=0, format=FORMAT_VERSION, fused=None)
    optimizer.state = adopted["state"]
    for group, complete in zip(optimizer.param_groups, adopted["param_groups"], strict=True):
        group.clear()
        group.update(complete)
