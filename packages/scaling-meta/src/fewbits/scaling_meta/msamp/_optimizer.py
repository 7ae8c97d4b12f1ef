"""The base class of MS-AMP's optimizers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fewbits.kernels._shared.protocol import is_dtensor

from .._model.convert import layers_of
from .._scales.model_state import model_state
from ._tensor_dist import TensorDist


class LBOptimizer(torch.optim.Optimizer):
    """A subclass defines ``lb_step``. ``step`` also updates the scales in ``model_state``."""

    set_grad_none = False

    def lb_step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define lb_step.")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self.lb_step(closure)
        model_state.update()
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def all_reduce_grads(self, model: nn.Module) -> None:
        """Averages the gradients of FP8 layers' weights across ranks, unless DDP or FSDP2 does."""
        if not isinstance(model, DistributedDataParallel):
            layers = layers_of(model).values()
            weights = dict.fromkeys(w for layer in layers for w in layer._weights().values())
            grads = [w.grad for w in weights if w.grad is not None and not is_dtensor(w)]
            TensorDist.all_reduce_avg(grads)
