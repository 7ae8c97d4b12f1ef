"""Checks calibration inputs, and runs a model on them without leaving a trace."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._internals import tree_leaves, tree_map

Input = Tensor | Mapping[str, Any]
# A function that runs the model, such as a pipeline's call. It may take the model as its argument.
Runner = Callable[..., object]
Calibration = Iterable[Input] | Runner

_ADVICE = {
    Tensor: " For one batch pass [batch]; for one sequence at a time, batch.split(1).",
    Mapping: " For one batch pass [batch].",
    str: " Tokenize text first.",
}


def _kind(value: object) -> str:
    advice = (text for kind, text in _ADVICE.items() if isinstance(value, kind))
    return f"{type(value).__name__}.{next(advice, '')}"


def checked_inputs(
    calibration: Calibration, operation: str = "quantize_model"
) -> list[Input] | Runner:
    """Reads the iterable once. Copies, because a loader may fill the same buffer again."""
    if callable(calibration) and not isinstance(calibration, Iterable):
        return calibration
    if isinstance(calibration, tuple(_ADVICE)) or not isinstance(calibration, Iterable):
        raise TypeError(
            f"{operation}: calibration must be an iterable of model inputs, not "
            + _kind(calibration)
        )
    inputs: list[Input] = []
    for index, batch in enumerate(calibration):
        if not isinstance(batch, Tensor | Mapping):
            raise TypeError(
                f"{operation}: calibration input {index} must be a tensor or a dict of keyword "
                f"arguments, not {_kind(batch)}"
            )
        inputs.append(_copied(batch, None))
    if not inputs:
        raise ValueError(f"{operation}: calibration holds no inputs. Was its iterator used up?")
    return inputs


def _copied(batch: Input, device: torch.device | None) -> Input:
    def leaf(value: Any) -> Any:
        is_tensor = isinstance(value, Tensor)
        return value.detach().to(device, copy=True) if is_tensor else copy.deepcopy(value)

    result: Input = tree_map(leaf, batch if isinstance(batch, Tensor) else dict(batch))
    return result


def call_runner(runner: Runner, model: nn.Module) -> None:
    """Every call draws the same random numbers, such as a diffusion pipeline's noise."""
    with torch.random.fork_rng(devices=[]):
        try:
            inspect.signature(runner).bind()
            arguments = []
        except TypeError:
            arguments = [model]
        runner(*arguments)


def _nbytes(value: object) -> float:
    """An object, such as a cache, may hold any amount."""
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    return 0 if isinstance(value, int | float | str | None) else math.inf


@contextmanager
def recording(model: nn.Module, most_bytes: float = math.inf) -> Iterator[list[Input]]:
    """Fills the list with what the model is called with, or leaves it empty if that is too much."""
    inputs: list[Input] = []
    names, total = list(inspect.signature(model.forward).parameters), 0.0

    def record(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal total
        is_bare = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        batch = args[0] if is_bare else dict(zip(names, args, strict=False)) | kwargs
        total += sum(map(_nbytes, tree_leaves(batch)))
        if total > most_bytes:
            inputs.clear()
        else:
            inputs.append(_copied(batch, None))

    with model.register_forward_pre_hook(record, prepend=True, with_kwargs=True):
        yield inputs


def recorded_inputs(runner: Runner, model: nn.Module) -> list[Input]:
    with evaluating(model), recording(model) as inputs:
        call_runner(runner, model)
    return inputs


def raise_if_the_machines_fault(error: Exception) -> None:
    """A lack of memory says nothing about the model, so it must not change the method."""
    if isinstance(error, MemoryError | OSError | torch.OutOfMemoryError):
        raise error
    if "DefaultCPUAllocator" in str(error):  # it has no class of its own
        raise MemoryError(str(error)) from error


def run(model: nn.Module, inputs: list[Input], index: int) -> None:
    """On a copy, because each input runs many times and a model may write to it."""
    batch = _copied(inputs[index], next(model.parameters()).device)
    try:
        model(batch) if isinstance(batch, Tensor) else model(**batch)
    except Exception as error:
        raise_if_the_machines_fault(error)
        given = f"shape {tuple(batch.shape)}" if isinstance(batch, Tensor) else f"keys {[*batch]}"
        raise ValueError(
            f"quantize_model: the model failed on calibration input {index} ({given}) with "
            f"{type(error).__name__}: {error}"
        ) from error


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, with every matmul an operator of its own and in the precision it was given."""
    with ExitStack() as stack:
        for module in model.modules():  # not eval(), which some modules override to merge weights
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        for device in {parameter.device.type for parameter in model.parameters()} - {"meta"}:
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.no_grad())
        yield
