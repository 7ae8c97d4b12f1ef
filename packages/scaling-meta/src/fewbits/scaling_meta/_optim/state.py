"""AdamW's stored format: what is checked, and how torch's own state becomes it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fewbits.kernels import encode_adamw_moment
from fewbits.kernels._shared.protocol import is_dtensor, local_part

from .._linear.layer import DTYPES

FORMAT_VERSION = 1
_UNSUPPORTED = "amsgrad", "capturable", "differentiable"


@dataclass
class Uncast:
    """Hides a parameter's state from torch, which would cast it to the parameter's dtype."""

    state: Any


def _is_below(value: Any, limit: float) -> bool:
    """Whether it is one number, in a tensor or not, from 0 up to the limit."""
    try:
        is_single = not isinstance(value, Tensor) or value.numel() == 1
        return is_single and bool(0 <= value < limit)
    except (TypeError, RuntimeError):
        return False


def check_structure(state_dict: object) -> None:
    """Checks the nesting that torch's load_state_dict relies on before ``adopt`` gets to run."""
    match state_dict:
        case {"state": Mapping(), "param_groups": [*groups]} if all(
            isinstance(group, Mapping)
            and isinstance(group.get("params"), list | tuple)
            and all(isinstance(key, Hashable) for key in group["params"])
            for group in groups
        ):
            return
    raise ValueError("AdamW: the state is damaged, or did not come from an optimizer.")


def check_group(group: dict[str, Any]) -> None:
    if type(group["format"]) is not int or group["format"] != FORMAT_VERSION:
        raise ValueError(
            f"AdamW: the state is in format {group['format']!r}, and this release reads format "
            f"{FORMAT_VERSION}. Upgrade fewbits-scaling-meta."
        )
    for name in *_UNSUPPORTED, "maximize", "decoupled_weight_decay", "bias_correction":
        if group.get(name) is not None and not _is_below(group[name], 2):
            raise TypeError(f"AdamW: {name} must be True or False, not {group[name]!r}.")
        if name in _UNSUPPORTED and group.get(name):
            raise ValueError(f"AdamW: {name}=True is not supported. Use torch.optim.AdamW.")
    for name in "lr", "eps", "weight_decay":
        if not _is_below(group[name], 2.0**64):
            raise ValueError(f"AdamW: {name} must be finite and not negative, not {group[name]}.")
    betas = group["betas"]
    is_pair = (
        betas.shape == (2,)
        if isinstance(betas, Tensor)
        else isinstance(betas, Sized) and len(betas) == 2
    )
    if not (is_pair and all(_is_below(beta, 1) for beta in betas)):
        raise ValueError(f"AdamW: betas must be two numbers in [0, 1), not {betas}.")
    if type(group["seed"]) is not int:
        raise TypeError(f"AdamW: seed must be an int, not {group['seed']!r}.")
    for param in group["params"]:
        if param.dtype not in DTYPES and param.requires_grad:
            raise TypeError(
                f"AdamW: parameters must be float32, bfloat16 or float16, not {param.dtype}."
            )


def fresh_state(param: Tensor) -> dict[str, Tensor]:
    dense = torch.contiguous_format
    return {
        "step": torch.zeros((), dtype=torch.int64, device="cpu"),
        "exp_avg_codes": torch.zeros_like(param, dtype=torch.uint8, memory_format=dense),
        "exp_avg_sq": torch.zeros_like(param, dtype=torch.bfloat16, memory_format=dense),
    }


def check_moments(param: Tensor, given: object) -> bool:
    """Checks a parameter's state, in torch's form or ours, and says whether it has begun."""
    if not isinstance(given, Mapping):
        raise ValueError(f"AdamW: a parameter's state is a {type(given).__name__}, not a dict.")
    if not given:
        return False
    first = given.get("exp_avg_codes", given.get("exp_avg"))
    if first is None or not {"step", "exp_avg_sq"} <= set(given):
        raise ValueError(f"AdamW: a parameter's state has {list(given)}, which is not Adam's.")
    if not _is_below(given["step"], 2.0**62):
        raise ValueError(f"AdamW: a parameter's step must be a count, not {given['step']!r}.")
    for moment in first, given["exp_avg_sq"]:
        is_dense = isinstance(moment, Tensor) and moment.layout == torch.strided
        if not is_dense or moment.is_complex() or (moment.is_meta and not param.is_meta):
            raise ValueError("AdamW: a moment is not a dense tensor of real values.")
        if moment.shape != param.shape or is_dtensor(moment) != is_dtensor(param):
            raise ValueError(
                f"AdamW: a {type(moment).__name__} of shape {tuple(moment.shape)} cannot be the "
                f"moment of a {type(param).__name__} of shape {tuple(param.shape)}."
            )
    return True


def adopt_moments(param: Tensor, given: Any) -> dict[str, Tensor]:
    if not check_moments(param, given):
        return {}
    state = fresh_state(param)
    state["step"].fill_(int(given["step"]))
    squares = local_part(state["exp_avg_sq"].copy_(given["exp_avg_sq"]))
    if "exp_avg_codes" in given:
        state["exp_avg_codes"].copy_(given["exp_avg_codes"])
    else:
        moment = local_part(given["exp_avg"]).to(squares.device)
        local_part(state["exp_avg_codes"]).copy_(encode_adamw_moment(moment, squares))
    return state


def adopt(
    groups: list[dict[str, Any]],
    states: dict[Any, Any],
    seed: int,
    read: Callable[[Tensor, Any], dict[str, Tensor]] = adopt_moments,
) -> dict[str, Any]:
    """Validates this AdamW's or torch's groups and state, and returns copies in our format."""
    defaults = {"seed": seed, "format": FORMAT_VERSION, "decoupled_weight_decay": True}
    complete = [defaults | {"maximize": False} | group for group in groups]
    for group in complete:
        if missing := {"lr", "betas", "eps", "weight_decay"} - set(group):
            raise ValueError(f"AdamW: a group lacks {sorted(missing)}, so it is not Adam's.")
        check_group(group)
        # These would have torch keep the step on the GPU.
        group.pop("fused", None), group.pop("foreach", None)
    adopted: dict[Any, Any] = collections.defaultdict(dict)
    for param, held in states.items():
        given = held.state if isinstance(held, Uncast) else held
        adopted[param] = read(param, given) if isinstance(param, Tensor) else given
    return {"param_groups": complete, "state": adopted}
