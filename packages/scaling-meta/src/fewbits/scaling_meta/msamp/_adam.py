"""MS-AMP's Adam optimizers, over our AdamW."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from .. import _internals
from .._optim.adamw import AdamW
from .._optim.state import FORMAT_VERSION, adopt, adopt_moments
from ._moments import NAMES, Moments, decoded
from ._optimizer import LBOptimizer
from ._parameter import ScalingParameter

_OPTIONS = "eps", "weight_decay", "maximize", "decoupled_weight_decay"


class LBAdamWBase(AdamW, LBOptimizer):
    """torch's AdamW in fp32, whose moments are rounded to the given dtypes between steps.

    uint8 stands for E4M3 and int8 for E5M2. A state dict of torch's or ours loads, in any dtypes.
    """

    _decoupled = True
    _moments: Moments | None  # None stands for those of our fused kernel

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        exp_avg_dtype: torch.dtype | None = None,
        exp_avg_sq_dtype: torch.dtype | None = None,
        tensor_scale: bool = True,
    ) -> None:
        self._moments = None
        if exp_avg_dtype or exp_avg_sq_dtype or not tensor_scale or not isinstance(self, LBAdamW):
            dtypes = exp_avg_dtype or torch.uint8, exp_avg_sq_dtype or torch.float16
            self._moments = Moments(*dtypes, tensor_scale)
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        switches = {"amsgrad": amsgrad, "maximize": maximize, "bias_correction": bias_correction}
        ours = {"decoupled_weight_decay": self._decoupled, "seed": 0, "format": FORMAT_VERSION}
        LBOptimizer.__init__(self, params, {**numbers, **switches, **ours})
        self._moments = self._moments or default_moments(self)

    step = LBOptimizer.step

    def lb_step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._step(closure)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        for param in group["params"] if self._moments else ():
            self._moments.require_whole(param)  # type: ignore[union-attr]
        self.param_groups.append(group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_moments": self._moments,
            "set_grad_none": self.set_grad_none,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = vars(self) | state
        adopted = adopt_as(own["_moments"], own["defaults"], state["param_groups"], state["state"])
        LBOptimizer.__setstate__(self, state | adopted)

    @_internals.disable_dynamo  # type: ignore[untyped-decorator]
    def _update(self, group: dict[str, Any], numbered: dict[int, Any]) -> None:
        if self._moments is None:
            super()._update(group, numbered)
            return
        for param in numbered.values():
            values, state = param.float(), decoded(self.state[param])
            moments = [state[name] if state else torch.zeros_like(values) for name in NAMES]
            done = int(state.get("step", 0))
            count = torch.tensor(done if group["bias_correction"] else math.inf, device="cpu")
            adam(
                *([values], [param.grad.float()], moments[:1], moments[1:], [], [count.double()]),
                **{name: group[name] for name in _OPTIONS},
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                lr=float(group["lr"]),
                amsgrad=False,
            )
            if values is not param:
                param.copy_(values)
            self.state[param] = self._moments.encoded(done + 1, moments)


def default_moments(optimizer: torch.optim.Optimizer) -> Moments | None:
    """MS-AMP's where the weights are MS-AMP's, and otherwise those of our fused kernel."""
    params = (param for group in optimizer.param_groups for param in group["params"])
    is_scaled = any(isinstance(param, ScalingParameter) for param in params)
    return Moments(torch.uint8, torch.float16) if is_scaled else None


def adopt_as(
    moments: Moments | None, defaults: dict[str, Any], groups: list[dict[str, Any]], states: Any
) -> dict[str, Any]:
    """Checked copies of the groups and the state of any Adam, with moments of the given form."""
    missing = {name: defaults[name] for name in ("decoupled_weight_decay", "bias_correction")}
    read = moments.adopted if moments else lambda p, given: adopt_moments(p, decoded(given))
    return adopt([missing | group for group in groups], states, 0, read)


class LBAdamW(LBAdamWBase):
    """Our fused ``AdamW``, or ``LBAdamWBase`` if given dtypes or a ``ScalingParameter``."""


class LBAdam(LBAdamW):
    """Adds the weight decay to the gradient, as torch's Adam does."""

    _decoupled = False

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        maximize: bool = False,
        *,
        bias_correction: bool = True,
        **moments: Any,
    ) -> None:
        options = lr, bias_correction, betas, eps, weight_decay, amsgrad
        super().__init__(params, *options, maximize=maximize, **moments)


class DSAdam(LBAdamW):
    """Takes the arguments of DeepSpeed's ``FusedAdam``."""

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        **others: Any,
    ) -> None:
        self._decoupled, self.set_grad_none = bool(adam_w_mode), set_grad_none
        super().__init__(params, lr, bias_correction, betas, eps, weight_decay, amsgrad, **others)
