"""materialize_module and is_on_meta_device."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from .._graph.memory import META
from .._internals import BareKernels
from .._record.meta_kernels import result_device
from .._record.session import suspended
from .._rng import reservations
from .building import Builder, Transform
from .checkpoint import Checkpoint, open_checkpoint
from .discovery import HeldTensor, Inventory
from .hub import locate
from .installing import SUCCESSOR, install, replace, require_swappable
from .loading import Loading, listed

M = TypeVar("M", bound=nn.Module)

_OLDEST_TRANSFORMERS = "5.17"  # whose rules of conversion are known to work here


def is_on_meta_device(module: nn.Module) -> bool:
    """Whether any tensor of the module is deferred, or any parameter or buffer is a meta tensor."""
    _require_module("is_on_meta_device", module)
    holdings = Inventory(module).holdings
    return any(holding.cells or holding.has_no_record for holding in holdings)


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
    eager one would be. ``checkpoint`` is a safetensors file, an index, a folder with either, or a
    name on the Hugging Face hub. A transformers model gets the tensors that ``from_pretrained``
    gives it, and any other those of ``load_state_dict(strict=False)``. A warning names what did not
    match, and it is a ValueError if that is most of the checkpoint and most of the module.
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
        stored = None if checkpoint is None else _open(checkpoint, module, stack)
        inventory = Inventory(module)
        _reject_plain_meta(inventory.holdings)
        deferred = [holding for holding in inventory.holdings if holding.cells]
        replaced = [holding for holding in deferred if SUCCESSOR in vars(holding.tensor)]
        deferred = [holding for holding in deferred if SUCCESSOR not in vars(holding.tensor)]
        if target is not None:
            _check_mesh_device(deferred, target)
        require_swappable(deferred)
        # All warnings come before the module changes, since a filter may turn them into errors.
        if stored is not None:
            loading = Loading(module, deferred, stored)
            stack.enter_context(loading.applied())
            _warn(loading.report)
        _warn(_report_unwritten(deferred))
        built = Builder(deferred, target, transform)
        if transform is not None:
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


def _open(
    source: str | os.PathLike[str], module: nn.Module, stack: contextlib.ExitStack
) -> Checkpoint:
    if not _is_pretrained(module):
        return open_checkpoint(locate(source, ()), (), stack)
    from .pretrained import as_pretrained

    extra_files = getattr(type(module.config), "extra_files", ())
    checkpoint = open_checkpoint(locate(source, extra_files), extra_files, stack)
    return stack.enter_context(as_pretrained(module, checkpoint))


def _is_pretrained(module: nn.Module) -> bool:
    """Avoids the import of transformers: if it is not imported, it has no models."""
    models = sys.modules.get("transformers.modeling_utils")
    return (
        models is not None
        and isinstance(module, models.PreTrainedModel)
        and TorchVersion(sys.modules["transformers"].__version__) >= _OLDEST_TRANSFORMERS
    )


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


def _reject_plain_meta(holdings: list[HeldTensor]) -> None:
    if names := [holding.name for holding in holdings if holding.has_no_record]:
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
