"""AdamW with three bytes of state for each parameter."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fewbits.kernels import adamw_step_
from fewbits.kernels._shared.protocol import is_dtensor, local_part

from .. import _internals
from .state import FORMAT_VERSION, Uncast, adopt, check_group, check_structure, fresh_state


class AdamW(torch.optim.Optimizer):
    """torch's AdamW, with an 8-bit first moment and a bf16 second one, in one fused kernel.

    The moments, and 16-bit parameters, are rounded stochastically. The bits depend on ``seed``, the
    parameter's place in the groups and the step alone, so replicas stay equal and a run resumes
    exactly. ``foreach`` and ``fused`` change nothing. torch's own state dicts load too.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        seed: int = 0,
    ) -> None:
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        switches = {"amsgrad": amsgrad, "capturable": capturable, "differentiable": differentiable}
        ours = {"decoupled_weight_decay": True, "seed": seed, "format": FORMAT_VERSION}
        super().__init__(params, {**numbers, **switches, "maximize": maximize, **ours})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        check_group(group)
        self.param_groups.append(group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_structure(state_dict)
        held = {key: Uncast(state) for key, state in state_dict["state"].items()}
        super().load_state_dict({**state_dict, "state": held})

    def __setstate__(self, state: dict[str, Any]) -> None:
        seed = getattr(self, "defaults", {}).get("seed", 0)
        super().__setstate__(state | adopt(state["param_groups"], state["state"], seed))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        members = ((group, param) for group in self.param_groups for param in group["params"])
        work = [(i, group, p) for i, (group, p) in enumerate(members) if p.grad is not None]
        for group in self.param_groups:
            check_group(group)
        if any(param.grad.layout != torch.strided for _, _, param in work):
            raise RuntimeError("AdamW: a gradient is sparse. Use torch.optim.SparseAdam for it.")
        with torch.no_grad():
            for index, group, param in work:
                self._update(index, group, param)
        return loss

    # Compiled, it would be reused for the next parameter with this one's gradient.
    @_internals.disable_dynamo  # type: ignore[untyped-decorator]
    def _update(self, index: int, group: dict[str, Any], param: Any) -> None:
        state = self.state[param]
        if not state:
            state.update(fresh_state(param))
        grad, first, step = param.grad.to(param.dtype), 0, int(state["step"]) + 1
        if is_dtensor(param):
            if grad.placements != param.placements:
                grad = grad.redistribute(param.device_mesh, param.placements)
            first = _first_index(param.shape, param.device_mesh, param.placements)
        digest = hashlib.blake2b(f"{group['seed']} {index} {step}".encode(), digest_size=4).digest()
        adamw_step_(
            *map(local_part, (param, grad, state["exp_avg_codes"], state["exp_avg_sq"])),
            step=step,
            lr=float(group["lr"]),
            betas=(float(group["betas"][0]), float(group["betas"][1])),
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            noise=int.from_bytes(digest, "little") + first,
            decoupled=group["decoupled_weight_decay"],
            maximize=group["maximize"],
        )
        state["step"].fill_(step)


@functools.lru_cache(maxsize=1024)
def _first_index(shape: torch.Size, mesh: Any, placements: Any) -> int:
    """The global index of the shard's first element, so that rows round as in one process."""
    offsets = _internals.shard_offsets(shape, mesh, placements)
    return sum(offset * math.prod(shape[dim + 1 :]) for dim, offset in enumerate(offsets))
