"""AdamW with three bytes of state for each parameter."""

from __future__ import annotations

import collections
import functools
import hashlib
import math
import struct
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fewbits.kernels import adamw_step_
from fewbits.kernels._shared.protocol import is_dtensor, local_part

from .. import _internals
from .state import FORMAT_VERSION, Uncast, adopt, check_group, check_structure, fresh_state

_OTHER_OPTIONS = (
    *("eps", "weight_decay", "seed"),
    *("decoupled_weight_decay", "maximize", "bias_correction"),
)
_NO_CORRECTION = 1 << 62  # a step at which every power of a beta is zero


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
        return self._step(closure)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        """Unlike ``step``, torch never wraps this in the step hooks."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            check_group(group)
        grads = [param.grad for group in self.param_groups for param in group["params"]]
        if {grad.layout for grad in grads if grad is not None} - {torch.strided}:
            raise RuntimeError("AdamW: a gradient is sparse. Use torch.optim.SparseAdam for it.")
        # Some trainers make a group of each parameter, so groups with equal options go together.
        alike: dict[Any, tuple[dict[str, Any], dict[int, Any]]] = {}
        first = 0
        for group in self.param_groups:
            options = *map(float, (group["lr"], *group["betas"])), *map(group.get, _OTHER_OPTIONS)
            members = enumerate(group["params"], first)
            if active := {i: param for i, param in members if grads[i] is not None}:
                alike.setdefault(options, (group, active))[1].update(active)
            first += len(group["params"])
        with torch.no_grad():
            for group, active in alike.values():
                self._update(group, active)
        return loss

    # Compiled, it would be reused for the next group with this one's gradients.
    @_internals.disable_dynamo  # type: ignore[untyped-decorator]
    def _update(self, group: dict[str, Any], numbered: dict[int, Any]) -> None:
        """Works on whole lists, because for small tensors a loop would outlast the kernel."""
        params = list(numbered.values())
        grads = [param.grad for param in params]
        states = [self.state[param] or self._start(param) for param in params]
        counters = [state["step"] for state in states]
        steps = [int(counter.item()) + 1 for counter in counters]
        needs_casts = [grad.dtype for grad in grads] != [param.dtype for param in params]
        # One at a time, cast gradients do not pile up, and a repeated parameter counts each step.
        is_serial = needs_casts or len(set(map(id, params))) < len(params)
        if len(set(keys := list(numbered) if is_serial else steps)) > 1:
            parts: dict[int, dict[int, Any]] = collections.defaultdict(dict)
            for key, index in zip(keys, numbered, strict=True):
                parts[key][index] = numbered[index]
            for part in parts.values():
                self._update(group, part)
            return
        codes, squares = ([s[name] for s in states] for name in ("exp_avg_codes", "exp_avg_sq"))
        noises = _noises(group["seed"], numbered, steps[0])
        if needs_casts:
            grads = [grads[0].to(params[0].dtype)]
        if any(map(is_dtensor, {type(param): param for param in params}.values())):
            for place, param in enumerate(params):
                grads[place], offset = _shard_of(grads[place], param)
                noises[place] += offset
            params, codes, squares = (list(map(local_part, t)) for t in (params, codes, squares))
        adamw_step_(
            *(params, grads, codes, squares),
            step=steps[0] if group.get("bias_correction", True) else _NO_CORRECTION,
            lr=float(group["lr"]),
            betas=(float(group["betas"][0]), float(group["betas"][1])),
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            noise=noises,
            decoupled=group["decoupled_weight_decay"],
            maximize=group["maximize"],
        )
        # A number in place of the tensor would be made into one for each counter.
        _internals.foreach_add_(counters, counters[0].new_ones(()), alpha=1)

    def _start(self, param: Tensor) -> dict[str, Tensor]:
        self.state[param].update(state := fresh_state(param))
        return state


def _shard_of(grad: Any, param: Any) -> tuple[Tensor, int]:
    """The gradient of this rank's part of the parameter, and that part's first global index."""
    if not is_dtensor(param):
        return grad, 0
    if grad.placements != param.placements:
        grad = grad.redistribute(param.device_mesh, param.placements)
    return local_part(grad), _first_index(param.shape, param.device_mesh, param.placements)


def _noises(seed: int, indices: Iterable[int], step: int) -> list[int]:
    """For each index, the 32-bit BLAKE2b hash of the text "seed index step"."""
    start, rest, digests = hashlib.blake2b(b"%d " % seed, digest_size=4), b"%%d %d" % step, []
    for index in indices:
        (whole := start.copy()).update(rest % index)
        digests.append(whole.digest())
    return list(struct.unpack(f"<{len(digests)}I", b"".join(digests)))


@functools.lru_cache(maxsize=1024)
def _first_index(shape: torch.Size, mesh: Any, placements: Any) -> int:
    """The global index of the shard's first element, so that rows round as in one process."""
    offsets = _internals.shard_offsets(shape, mesh, placements)
    return sum(offset * math.prod(shape[dim + 1 :]) for dim, offset in enumerate(offsets))
