"""What every converted module of experts shares: grouped matmuls, and routing around them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fewbits.kernels._shared.protocol import is_dtensor

from .._linear.converted import ConvertedLayer, attribute
from .._linear.layer import compute_dtype
from .._scales.meta import ScalingMeta
from .ops import grouped_linear


class Float8Experts(ConvertedLayer):
    """The base of the mixins for modules that hold a stack of matrices, one for each expert."""

    num_experts: int

    def _set_up(self, recipe: str, metas: dict[str, ScalingMeta]) -> None:
        # An expert may wait many steps for a token, so a history of its amax would go stale.
        super()._set_up(recipe, {})

    def _multiply(
        self, x: Tensor, name: str, bounds: Tensor, *, inputs_first: bool, bias: Any = None
    ) -> Tensor:
        """Rows ``bounds[e]`` to ``bounds[e + 1]`` times expert ``e`` of the named stack."""
        weight, kind = attribute(self, name), type(self).__name__
        if is_dtensor(weight) or is_dtensor(x):
            raise TypeError(
                f"{kind}: experts cannot run on DTensors. Under FSDP2, call the sharded module "
                "itself. With tensor or expert parallelism, leave them out with skip=."
            )
        if not (x.is_meta or torch.is_autocast_enabled(x.device.type)):
            x = x.to(weight.dtype)  # as transformers does, after a norm that is kept in fp32
        experts = len(bounds) - 1
        stack = weight if weight.ndim == 3 else weight.unflatten(0, (experts, -1))
        dtype = compute_dtype(kind, x, weight, stack.shape[1 if inputs_first else 2])
        keep = weight.requires_grad and torch.is_grad_enabled()
        stream = self._weight_names.index(name) * experts
        call = self.recipe, dtype, inputs_first, self.training, False, "", stream
        out: Tensor = grouped_linear(self._handle, x, stack, bias, bounds, keep, *call)[0]
        return out


def equal_bounds(rows: Tensor, experts: int) -> Tensor:
    return torch.arange(experts + 1, device="cpu") * (rows.shape[0] // experts)


def routed(
    run: Callable[[Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
    experts: int,
) -> Tensor:
    """The weighted sum of each token's chosen experts. A choice that names no expert adds zero.

    ``run`` takes the tokens' copies sorted by expert, the experts' bounds, and each copy's expert.
    """
    ids, order = choices.flatten().sort(stable=True)
    bounds = torch.searchsorted(ids, torch.arange(experts + 1, device=ids.device, dtype=ids.dtype))
    # Unlike that of indexing, this gather's gradient is summed in a fixed order on every device.
    out = run(F.embedding(order // choices.shape[-1], x), bounds, ids)
    out = out.index_select(0, order.argsort()).view(*choices.shape, out.shape[1])
    return (out * weights.unsqueeze(-1)).sum(-2).to(x.dtype)
