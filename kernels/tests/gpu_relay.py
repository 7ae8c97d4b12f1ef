"""Lets a test that is written for CPU tensors run its kernels on a GPU."""

import torch

from fewbits.kernels import PackedMatrix
from fewbits.kernels._activations import InputRounding
from fewbits.kernels._backends import cuda
from fewbits.kernels._backends.draw import Draw
from fewbits.kernels._backends.training_args import AdamTensors, Cast


class GpuRelay:
    """A back end that copies each call's tensors to a device, as misaligned as they were."""

    def __init__(self, device):
        self._device = device

    def __getattr__(self, op):
        def relayed(*arguments):
            pairs = []
            result = getattr(cuda, op)(*(self._send(argument, pairs) for argument in arguments))
            for original, copy in pairs:
                original.data.copy_(copy)
            return None if result is None else result.cpu()

        return relayed

    def _send(self, value, pairs):
        if isinstance(value, PackedMatrix | Draw | Cast | InputRounding | AdamTensors):
            return type(value)(*(self._send(part, pairs) for part in value))
        if type(value) in (list, tuple):
            return [self._send(part, pairs) for part in value]
        if not isinstance(value, torch.Tensor):
            return value
        skew = value.data_ptr() % 16 // value.element_size()
        room = torch.empty(skew + value.numel(), dtype=value.dtype, device=self._device)
        copy = room[skew:].view(value.shape).copy_(value.detach())
        pairs.append((value, copy))
        return copy
