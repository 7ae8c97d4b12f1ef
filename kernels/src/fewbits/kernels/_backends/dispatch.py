"""Chooses the back end for each call."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Literal, Protocol

import torch
from torch import Tensor

from .._activations import InputRounding
from .._formats import FloatFormat
from .._packed import PackedMatrix
from . import cpu, cuda, reference
from .cpu import extension
from .cuda import driver
from .draw import Draw
from .forced import forced_backend
from .training_args import AdamStep, AdamTensors, Cast, Fp4Cast


class Backend(Protocol):
    """Each function fills the contiguous, non-empty outputs that it is given.

    ``largest`` is a scalar that receives the input's largest magnitude (fp32) or code (int32).
    It starts at zero, except that ``quantize`` finds its ``min_amax`` there.
    With ``noise``, rounding is stochastic. ``random`` takes matrices; only dropout has an ``x``.
    ``lines`` starts at zero, and receives the largest magnitude of each row and then each column.
    A global scale is a scalar, except that ``grouped_linear`` may get one for each expert. That
    takes matrices and int64 ``experts``, whose range it must check. Row ``n`` of its output is
    row ``n // (len(out) // len(x))`` of ``x`` times expert ``experts[n]``.
    """

    def encode(
        self, x: Tensor, fmt: FloatFormat, out: Tensor, largest: Tensor, noise: Draw | None
    ) -> None: ...
    def decode(self, codes: Tensor, fmt: FloatFormat, out: Tensor, largest: Tensor) -> None: ...
    def quantize(
        self, x: Tensor, search: bool, out: PackedMatrix, largest: Tensor, noise: Draw | None
    ) -> None: ...
    def dequantize(self, packed: PackedMatrix, out: Tensor) -> None: ...
    def linear(self, x: Tensor, packed: PackedMatrix, bias: Tensor | None, out: Tensor) -> None: ...
    def round_input(self, x: Tensor, rounding: InputRounding, out: Tensor) -> None: ...
    def rounded_linear(
        self,
        x: Tensor,
        packed: PackedMatrix,
        bias: Tensor | None,
        out: Tensor,
        rounding: InputRounding,
    ) -> None: ...
    def grouped_linear(
        self,
        x: Tensor,
        packed: PackedMatrix,
        bias: Tensor | None,
        out: Tensor,
        rounding: InputRounding | None,
        experts: Tensor,
        num_experts: int,
    ) -> None: ...
    def philox(self, counter: Tensor, key: Tensor, out: Tensor) -> None: ...
    def random(self, x: Tensor | None, draw: Draw, out: Tensor) -> None: ...
    def maxima(self, x: Tensor, lines: Tensor | None, largest: Tensor) -> None: ...
    def cast(self, x: Tensor, job: Cast, largest: Tensor) -> None: ...
    def hadamard_maxima(self, x: Tensor, out: Tensor) -> None: ...
    def cast_fp4(self, x: Tensor, job: Fp4Cast, out: PackedMatrix) -> None: ...
    def adamw(self, tensors: AdamTensors, step: AdamStep) -> None: ...


@contextlib.contextmanager
def _forcing(name: str | None) -> Iterator[None]:
    token = forced_backend.set(name)
    try:
        yield
    finally:
        forced_backend.reset(token)


@contextlib.contextmanager
def backend(name: Literal["reference", "cpu", "cuda"]) -> Iterator[None]:
    """Within the block, this thread's ops run on the named back end or raise RuntimeError.

    So do their backward passes, whenever they run.
    """
    if name not in ("reference", "cpu", "cuda"):
        raise ValueError(f"backend: the name must be 'reference', 'cpu' or 'cuda', not {name!r}.")
    if name == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("backend: 'cuda' is not available, because torch sees no GPU.")
    if name == "cpu" and isinstance(reason := extension.load(), str):
        raise RuntimeError(f"backend: 'cpu' is not available, because {reason}.")
    with _forcing(name):
        yield


def keeping_backend(name: str | None) -> contextlib.AbstractContextManager[None]:
    """Restores the forward pass's back end, since a GPU's backward pass runs on another thread."""
    return _forcing(forced_backend.get() or name)


@functools.cache
def _fall_back(reason: str) -> Backend:
    warnings.warn(f"fewbits is using its slow reference back end, because {reason}.", stacklevel=2)
    return reference


def backend_for(tensor: Tensor) -> Backend:
    forced = forced_backend.get()
    if forced == "reference":
        return reference
    if tensor.is_cpu and forced != "cuda":
        library = extension.load()
        return _fall_back(library) if isinstance(library, str) else cpu
    if tensor.is_cuda and forced != "cpu":
        if (reason := driver.obstacle(tensor.device)) is None:
            return cuda
        if forced is None:
            return _fall_back(reason)
        raise RuntimeError(f"backend: 'cuda' cannot run, because {reason}.")
    if forced is not None:
        raise RuntimeError(f"backend: {forced!r} cannot run a tensor on {tensor.device}.")
    return _fall_back(f"it has no kernels for {tensor.device.type} tensors")
