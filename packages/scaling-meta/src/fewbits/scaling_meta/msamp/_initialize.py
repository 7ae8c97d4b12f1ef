"""The two functions at the top of MS-AMP."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._distributed import clipping
from .._model.convert import M
from .._model.levels import switch_optimizer
from ._adam import DSAdam, LBAdam, LBAdamW, adopt_as, default_moments
from ._linear import replace_in_place
from ._moments import Moments

_MOMENTS = {"O1": Moments(torch.float32, torch.float32), "O2": None}


def initialize(
    model: M, optimizer: Optimizer | None = None, opt_level: str = "O1", use_te: bool = False
) -> tuple[M, Optimizer]:
    """Converts the model and turns the optimizer into an ``LBOptimizer``, both in place.

    O1 keeps Adam's moments in fp32, and O2 in 8 and 16 bits. DDP may wrap the model before or
    afterwards, and then sends gradients in FP8.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"initialize: model must be an nn.Module, not {type(model).__name__}.")
    if opt_level not in list(_MOMENTS):
        raise ValueError(
            f"initialize: opt_level must be 'O1' or 'O2', not {opt_level!r}. "
            "fewbits.scaling_meta.initialize has an O3 for FSDP2."
        )
    if use_te:
        raise NotImplementedError("initialize: use_te=True is not supported. Use nn.Linear layers.")
    if optimizer is None:
        optimizer = torch.optim.AdamW(model.parameters())
    kind, moments = _counterpart(optimizer), _MOMENTS[opt_level] or default_moments(optimizer)
    decoupled = bool(getattr(optimizer, "adam_w_mode", kind is LBAdamW))
    defaults = {"decoupled_weight_decay": decoupled, "bias_correction": True, "maximize": False}
    defaults |= optimizer.defaults
    adopted = adopt_as(moments, defaults, optimizer.param_groups, optimizer.state)
    replace_in_place(model)
    optimizer.defaults = defaults
    vars(optimizer)["_moments"] = moments
    switch_optimizer(optimizer, kind, adopted)
    return model, optimizer


def _counterpart(optimizer: object) -> type[LBAdamW]:
    """Only for the exact classes, since a subclass's own step would be lost."""
    kind = type(optimizer)
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        return LBAdam if kind is torch.optim.Adam else LBAdamW
    if kind.__name__ == "FusedAdam" and kind.__module__.startswith("deepspeed."):
        return DSAdam
    raise ValueError(
        "initialize: optimizer must be torch's Adam or AdamW or DeepSpeed's FusedAdam, not "
        f"{kind.__name__}. LinearReplacer.replace(model) works with any optimizer."
    )


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """torch's function, except that a ``max_norm`` of zero or less only measures the norm."""
    limit = max_norm if max_norm > 0 else math.inf
    return clipping.clip_grad_norm_(parameters, limit, norm_type, error_if_nonfinite)
