"""Adam's moments in the dtypes that a caller names, with one scale for each tensor."""

from __future__ import annotations

import collections
import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fewbits.kernels import adamw_moment
from fewbits.kernels._shared.protocol import is_dtensor, local_part

from .._optim.state import adopt_moments, check_moments
from .._scales.compute import is_usable
from .._scales.tensor import amax_of, scaled_values, unscaled_values
from ._dtypes import Dtypes
from ._meta import ScalingMeta, scale_for
from ._tensor import ScalingTensor

NAMES = "exp_avg", "exp_avg_sq"
_SCALED = torch.uint8, torch.int8, torch.float16


class _State(dict[str, Any]):
    """A file gets each ScalingTensor as two plain tensors, which ``torch.load`` accepts."""

    def __reduce__(self) -> tuple[Any, ...]:
        stored = {}
        for name, item in self.items():
            if isinstance(item, ScalingTensor):
                stored[f"{name}_value"] = item.value.view(Dtypes.qtype_to_dtype[item.qtype])
                stored[f"{name}_scale_inv"] = item.meta.scale_inv
            else:
                stored[name] = item
        return collections.OrderedDict, (), None, None, iter(stored.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> _State:
        return _State(copy.deepcopy(dict(self), memo))


@dataclasses.dataclass(frozen=True)
class Moments:
    """An fp32 moment is an ordinary tensor, and any other a ``ScalingTensor``."""

    exp_avg: torch.dtype
    exp_avg_sq: torch.dtype
    tensor_scale: bool = True

    def __post_init__(self) -> None:
        for name in NAMES:
            if (dtype := getattr(self, name)) not in (*_SCALED, torch.float32):
                raise TypeError(
                    f"LBAdamW: {name}_dtype must be uint8 (E4M3), int8 (E5M2), float16 or float32, "
                    f"not {dtype}."
                )

    def require_whole(self, param: Tensor) -> None:
        if is_dtensor(param) and {self.exp_avg, self.exp_avg_sq} != {torch.float32}:
            raise ValueError(
                "LBAdamW: a sharded moment cannot have one scale. Leave the moments' dtypes out."
            )

    def encoded(self, step: int, moments: list[Tensor]) -> dict[str, Any]:
        state = _State(step=torch.tensor(step, device="cpu"))
        for name, moment in zip(NAMES, moments, strict=True):
            if (dtype := getattr(self, name)) == torch.float32:
                state[name] = moment
                continue
            qtype = Dtypes.dtype_to_qtype[dtype]
            scale = scale_for(amax_of(moment), qtype) if self.tensor_scale else moment.new_ones(())
            meta = ScalingMeta(qtype, scale, scale.reciprocal())
            state[name] = ScalingTensor(scaled_values(moment, qtype, scale), meta)
        return state

    def adopted(self, param: Tensor, given: object) -> dict[str, Tensor]:
        """A checked copy of a state in any form that ``decoded`` reads."""
        if not check_moments(param, state := decoded(given)):
            return {}
        self.require_whole(param)
        if "exp_avg_codes" in state:
            fused = adopt_moments(param, state)
            state["exp_avg"] = torch.empty_like(fused["exp_avg_sq"], dtype=torch.float32)
            parts = local_part(fused["exp_avg_codes"]), local_part(fused["exp_avg_sq"])
            local_part(state["exp_avg"]).copy_(adamw_moment(*parts))
        moments = [state[name].to(param.device, torch.float32, copy=True) for name in NAMES]
        return self.encoded(int(state["step"]), moments)


def decoded(given: Any) -> Any:
    """The state without scales. Other states are left as they are, for the caller to check."""
    if not isinstance(given, Mapping):
        return given
    state = dict(given)
    for name in NAMES:
        if isinstance(state.get(name), ScalingTensor):
            state[name] = state[name].float()
        if (value := state.pop(f"{name}_value", None)) is None:
            continue
        inverse = state.pop(f"{name}_scale_inv", None)
        has_scale = isinstance(inverse, Tensor) and not inverse.ndim and is_usable(inverse)
        if not (has_scale and getattr(value, "dtype", None) in _SCALED):
            raise ValueError(f"LBAdamW: the scaled {name} of a parameter is damaged.")
        state[name] = unscaled_values(value, Dtypes.dtype_to_qtype[value.dtype], inverse)
    return state
