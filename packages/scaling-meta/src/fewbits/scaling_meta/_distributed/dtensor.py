"""Runs a layer whose weight is a DTensor on its local shards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fewbits.kernels._shared.protocol import is_dtensor


def sharded_linear(
    run: Callable[[Tensor, Tensor, Tensor | None, str], Tensor],
    x: Any,
    weight: Any,
    bias: Any,
    inputs_first: bool,
) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not (is_dtensor(x) and is_dtensor(weight) and x.device_mesh == weight.device_mesh):
        raise TypeError(
            "Float8Linear: the input and the weight must both be DTensors on one mesh, or neither. "
            "Under FSDP2, call the sharded module itself."
        )
    mesh, last, splits = weight.device_mesh, x.ndim - 1, ""
    # For each dimension of the mesh: the input, its gradient, the weight's gradient, the output.
    row: tuple[Any, Any, Any, Any]
    plan = []
    for dim, (held, given) in enumerate(zip(weight.placements, x.placements, strict=True)):
        if held == Shard(int(inputs_first)):
            axis, row = "out", (Replicate(), Partial(), held, Shard(last))
        elif held == Shard(1 - inputs_first):
            axis, row = "in", (Shard(last), Shard(last), held, Partial())
        elif not held.is_replicate():
            raise ValueError(f"Float8Linear: cannot multiply by a weight placed as {held}.")
        elif given.is_shard() and given.dim != last:
            axis, row = "tokens", (given, given, Partial(), given)
        else:
            axis, row = "", (held, held, held, held)
        plan.append(row)
        if axis and mesh.size(dim) > 1:
            splits += f"{axis}={mesh.get_group(dim).group_name},"
    inputs, input_grads, weight_grads, outputs = ([each[i] for each in plan] for i in range(4))
    local_input = x.redistribute(mesh, inputs).to_local(grad_placements=input_grads)
    local_bias = None
    # Partial sums must get the bias only once, so there it is left to DTensor.
    if bias is not None and not any(place.is_partial() for place in outputs):
        parts = [Shard(0) if place.is_shard() else place for place in weight.placements]
        grads = [Shard(0) if place.is_shard() else place for place in weight_grads]
        local_bias, bias = bias.redistribute(mesh, parts).to_local(grad_placements=grads), None
    out = run(local_input, weight.to_local(grad_placements=weight_grads), local_bias, splits)
    like = torch.empty((*x.shape[:-1], weight.shape[inputs_first]), device="meta")
    whole = DTensor.from_local(out, mesh, outputs, shape=like.shape, stride=like.stride())
    return whole if bias is None else whole + bias.to(out.dtype)
