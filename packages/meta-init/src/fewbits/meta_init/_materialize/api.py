"""materialize_module and is_on_meta_device."""

from __future__ import annotations

import contextlib
import os
import warnings
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._graph.memory import META, device_of
from .._internals import BareKernels, DisableTorchFunction
from .._record.meta_kernels import result_device
from .._record.session import suspended
from .._rng import reservations
from .._tensor.deferred import reattach_cell
from .building import Builder, Transform
from .checkpoint import open_checkpoint
from .discovery import HeldTensor, Inventory, leaves_of
from .installing import SUCCESSOR, install, replace, require_swappable
from .loading import Loading, listed

M = TypeVar("M", bound=nn.Module)


def is_on_meta_device(module: nn.Module) -> bool:
    """Whether any tensor of the module is deferred, or any parameter or buffer is a meta tensor."""
    _require_module("is_on_meta_device", module)
    holdings = Inventory(module).holdings
    return any(holding.cells or _has_no_record(holding) for holding in holdings)


def materialize_module(
    module: M,
    *,
    device: torch.device | str | int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    transform: Transform | None = None,
) -> M:
    """Gives a module's deferred tensors the values of an eager build, in place, and returns it.

    Real tensors are left alone, no random generator moves, and on an error nothing has changed.
    Memory that the constructor never wrote is zero, with a warning if that is a whole parameter or
    buffer.

    ``device`` receives the tensors, with their values unchanged; by default each goes where the
    eager one would be. ``checkpoint`` is a safetensors file, an index, or a folder with either. It
    acts as ``load_state_dict(strict=False)``, and a warning names what did not match.
    ``transform(name, tensor)`` gets each parameter once, as soon as it is made, and returns the
    tensor to keep in its place.
    """
    _require_module("materialize_module", module)
    if transform is not None and not callable(transform):
        raise TypeError(
            f"materialize_module: transform must be callable, not {type(transform).__name__}."
        )
    if checkpoint is not None and not isinstance(checkpoint, (str, os.PathLike)):
        raise TypeError(
            f"materialize_module: checkpoint must be a path, not {type(checkpoint).__name__}."
        )
    with suspended(), torch.inference_mode(False), contextlib.ExitStack() as stack:
        target = _target_device(device)
        inventory = Inventory(module)
        _reject_plain_meta(inventory.holdings)
        for holding in inventory.holdings:
            reattach_cell(holding.tensor)  # in case its class's own ``data`` setter bypassed ours
        deferred = [holding for holding in inventory.holdings if holding.cells]
        replaced = [holding for holding in deferred if SUCCESSOR in vars(holding.tensor)]
        deferred = [holding for holding in deferred if SUCCESSOR not in vars(holding.tensor)]
        if target is not None:
            _check_mesh_device(deferred, target)
        require_swappable(deferred)
        # All warnings come before the module changes, since a filter may turn them into errors.
        if checkpoint is not None:
            loading = Loading(module, deferred, open_checkpoint(checkpoint, stack))
            stack.enter_context(loading.applied())
            _warn(loading.report)
        _warn(_report_unwritten(deferred))
        built = Builder(deferred, target, transform)
        _warn(_report_cast_guarded(built.results))

        for cell, storage in built.kept.items():
            cell.contents = storage
        install(built.results)
        for holding in replaced:
            replace(holding, vars(holding.tensor)[SUCCESSOR])
        with BareKernels():
            for generator in inventory.generators:  # one may have been set to a stand-in
                reservations.settle(generator)
    return module


def _warn(note: str) -> None:
    if note:
        warnings.warn(f"materialize_module: {note}", stacklevel=3)


def _require_module(function: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"{function}: expected an nn.Module, not {type(module).__name__}.")


def _target_device(device: torch.device | str | int | None) -> torch.device | None:
    if device is None:
        return None
    try:
        target = result_device({"device": torch.device(device)}, [])
    except (RuntimeError, AssertionError) as error:  # torch asserts that it was built with CUDA
        raise ValueError(
            f"materialize_module: cannot use the device {device!r}: {error}"
        ) from error
    if target == META:
        raise ValueError("materialize_module: the device must have memory, and 'meta' has none.")
    return target


def _has_no_record(holding: HeldTensor) -> bool:
    with DisableTorchFunction():
        return bool(holding.places) and META in map(device_of, leaves_of(holding.tensor))


def _reject_plain_meta(holdings: list[HeldTensor]) -> None:
    if names := [holding.name for holding in holdings if _has_no_record(holding)]:
        raise ValueError(
            f"materialize_module: nothing is known of the values of {listed(names, 3)}, made on "
            "the plain meta device. Build the module in init_meta_context(), without naming 'meta'."
        )


def _check_mesh_device(holdings: list[HeldTensor], target: torch.device) -> None:
    for holding in holdings:
        mesh = getattr(holding.tensor, "device_mesh", None)
        if mesh is not None and mesh.device_type != target.type:
            raise ValueError(
                f"materialize_module: {holding.name!r} is sharded over {mesh.device_type} devices, "
                f"so it cannot go to {target}. Leave device= out."
            )


def _report_unwritten(holdings: list[HeldTensor]) -> str:
    names = [held.name for held in holdings if held.places and held.is_unwritten]
    return f"Never initialised, and so filled with zeros: {listed(names)}." if names else ""


def _report_cast_guarded(results: list[tuple[HeldTensor, Tensor]]) -> str:
    names = [it.name for it, real in results if real.dtype != it.tensor.dtype and it.is_guarded]
    advice = "Cast the model before materializing it, which spares them."
    return f"Guarded, but cast by transform: {listed(names)}. {advice}" if names else ""
