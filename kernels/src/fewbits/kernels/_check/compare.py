"""Compares this machine's compiled kernels with the reference, since compilers have faults too."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.cpu import extension
from .._backends.cpu.extension import Isa
from .._backends.cuda import driver
from .._backends.dispatch import backend
from .._packed import PackedMatrix
from . import cases
from .cases import Case
from .decoder import DECODER

# The decoder is no torch operator, and runs only on CPUs.
CHECKS = {**cases.CHECKS, "decoder": DECODER}
_CPU = torch.device("cpu")


class Target(NamedTuple):
    """A GPU, or the CPU with one instruction set."""

    device: torch.device
    isa: Isa | None = None

    def __str__(self) -> str:
        return str(self.device) if self.isa is None else self.isa.name.lower()

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        with (
            contextlib.nullcontext() if self.isa is None else extension.using(self.isa),
            backend("cuda" if self.device.type == "cuda" else "cpu"),
        ):
            yield


def available_targets() -> list[Target]:
    library = extension.load()
    isas = () if isinstance(library, str) else library.supported
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    usable = [Target(gpu) for gpu in gpus if driver.obstacle(gpu) is None]
    return [Target(_CPU, isa) for isa in isas] + usable


def _copied(value: Any, device: torch.device) -> Any:
    if isinstance(value, PackedMatrix):
        return PackedMatrix._make(_copied(part, device) for part in value)
    return value.to(device, copy=True) if isinstance(value, Tensor) else value


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value.cpu()] if isinstance(value, Tensor) else []


def _results(case: Case, device: torch.device) -> list[Tensor]:
    return _tensors(case.call(*(_copied(value, device) for value in case.inputs)))


def _differing(actual: Tensor, expected: Tensor) -> Tensor:
    """Zeros must have the same sign, and any NaN equals any other."""
    if not actual.is_floating_point():
        return actual.long() != expected.long()
    bits = torch.int32 if actual.dtype == torch.float32 else torch.int16
    return (actual.view(bits) != expected.view(bits)) & ~(actual.isnan() & expected.isnan())


def _fault(case: Case, expected: list[Tensor], target: Target) -> str | None:
    try:
        with target.selected():
            results = _results(case, target.device)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        if case.bound is None:
            wrong = _differing(actual, wanted)
        else:
            wrong = ~((actual - wanted).abs() <= case.bound(target.device))
        if wrong.any():
            first = int(wrong.flatten().nonzero()[0])
            return (
                f"{int(wrong.sum())} of {wrong.numel()} values of result {index} differ; number "
                f"{first} is {actual.flatten()[first].item()}, not {wanted.flatten()[first].item()}"
            )
    return None


def faults_of(op: str, targets: Sequence[Target], *, every_combination: bool) -> dict[Target, str]:
    """The first fault of the operator on each target that has one."""
    faults: dict[Target, str] = {}
    for options in CHECKS[op].options(every_combination) if targets else ():
        with backend("reference"):
            case = CHECKS[op].prepare(**options)
            expected = _results(case, _CPU) if case.exact is None else [case.exact]
        for target in targets:
            if target not in faults and (fault := _fault(case, expected, target)):
                described = ", ".join(f"{name}={value}" for name, value in options.items())
                faults[target] = f"{fault} ({described})"
    return faults


def check() -> str | None:
    """Prints a line for each operator, and returns what went wrong, if anything did."""
    targets = available_targets()
    if not targets:
        return "check: only the reference back end can run here, so there is nothing to compare."
    print(f"Comparing {', '.join(map(str, targets))} with the reference:")
    cpus = [target for target in targets if target.device == _CPU]
    gpus = [target for target in targets if target.device != _CPU]
    failed = []
    for op in CHECKS:
        print(f"  {op}: ", end="", flush=True)  # first, so that a crash names it too
        # On a GPU each combination is a compilation.
        faults = faults_of(op, cpus, every_combination=True)
        faults |= faults_of(op, gpus if op in cases.CHECKS else [], every_combination=False)
        print("FAILED" if faults else "ok")
        for target, fault in faults.items():
            print(f"    {target}: {fault}")
            failed.append(f"{op} on {target}")
    if not failed:
        return None
    return (
        f"check: {', '.join(failed)} failed. Please report it with this output and your compiler's "
        f"version. Until then, cap the instruction set with {extension.ISA_VARIABLE}, "
        'reinstall with another compiler (CXX), or use backend("reference").'
    )
