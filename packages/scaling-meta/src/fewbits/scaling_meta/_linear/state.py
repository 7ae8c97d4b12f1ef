"""What a layer keeps between calls, which its forward and backward passes read and update."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor

from fewbits.kernels import FloatFormat, PackedMatrix, decode, dequantize_blocks
from fewbits.kernels._shared.protocol import is_dtensor

from .._scales.module import ScalingModule
from .._scales.noise import NoiseClock
from .recipes import WHOLE

ROLES = "input", "weight", "ograd"  # ograd is MS-AMP's name for the output's gradient


class Sharding:
    """The largest device mesh that the weight has been on. FSDP2 unshards it before each call."""

    mesh: Any = None

    def notice(self, weight: Any) -> None:
        if is_dtensor(weight) and (
            self.mesh is None or weight.device_mesh.size() > self.mesh.size()
        ):
            self.mesh = weight.device_mesh

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharding, ()


class LayerHealth:
    """HealthMonitor's samples of one layer. They stay on the device, to avoid synchronizing."""

    def __init__(self, length: int) -> None:
        self.samples: dict[str, collections.deque[Tensor]] = {
            role: collections.deque(maxlen=length) for role in ROLES
        }

    def record(self, role: str, x: Tensor, packed: PackedMatrix) -> None:
        if not x.numel():
            return
        scheme, x = packed.scheme, x.detach()
        inverses = packed.scales
        if isinstance(scheme.scale, FloatFormat):
            inverses = decode(inverses, scheme.scale)
        if packed.global_scale is not None:
            inverses = inverses / packed.global_scale
        flushed = ((dequantize_blocks(packed) == 0) & (x != 0)).count_nonzero()
        # Finer scales are computed from the values themselves, so only a tensor's can saturate.
        saturated = torch.zeros_like(flushed)
        if scheme.block == WHOLE:
            saturated = (x.float().abs() > scheme.element.max * inverses).count_nonzero()
        sample = 1 / inverses.amax(), saturated / x.numel(), flushed / x.numel()
        self.samples[role].append(torch.stack(sample))


class LayerState(ScalingModule):
    recipe: str
    _sharding: Sharding
    _noise: tuple[NoiseClock, int]  # and the layer's place in it, under stochastic rounding
    _monitor: LayerHealth | None = None
    _last_dtype: torch.dtype | None = None
