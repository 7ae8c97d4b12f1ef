"""Runs a model's own initialisers with keyed draws."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fewbits.kernels._shared.protocol import declared, local_part

from .. import _internals
from .._arguments import integer
from .._keyed.shards import locate
from .init_recording import Draft, Drafting
from .inspection import is_marked_shard
from .names import join, module_names, require_distinct, selected

Model = TypeVar("Model", bound=nn.Module)
Initialiser = Callable[[nn.Module], object]
# A module's dict of parameters or buffers, a name in it, and the draft of what was there.
Slot = tuple[dict[str, Any], str, Draft]

_OPERATION = "init_model"


def init_model(
    model: Model,
    seed: int,
    *,
    init: Initialiser | None = None,
    names: Mapping[str, str] | None = None,
    skip: Iterable[str] = (),
) -> Model:
    """Initialises the model again, in place, with values that do not depend on its sharding.

    It runs each module's ``reset_parameters``, then transformers' ``_init_weights``, then ``init``
    on each module as ``model.apply`` would. They see whole tensors, and a parameter's draw is keyed
    by ``key(seed, name)``. A parameter that none of them sets is an error, unless a glob in
    ``skip`` leaves it alone. ``names`` maps modules to their names in the whole model, if this is a
    part. Nothing changes if it raises.
    """
    seed = integer(_OPERATION, "seed", seed)
    modules = module_names(_OPERATION, model, names)
    for module in modules:
        if _internals.is_fsdp_module(module):
            module.reshard()  # type: ignore[operator]  # Writes to gathered copies would be lost.
    with torch.inference_mode(False), torch.no_grad():
        slots, left = _make_drafts(modules, skip)
        drafts = list(dict.fromkeys(draft for _, _, draft in slots))
        drafting = Drafting(seed, drafts)
        with _with_stand_ins(slots):
            with drafting.running():
                for module, initialiser in _initialisers(model, modules, init):
                    drafting.module = modules[module]
                    initialiser(module)
            results = _results([slot for slot in slots if slot[2].name not in left], drafting)
        for draft, whole in results.items():
            local, shard = locate(_OPERATION, draft.target)
            if whole is None:
                if local.is_meta:  # It is deferred, and now need not run its constructor's draws.
                    local.zero_()
                for write in draft.writes:
                    write(draft.target)
            elif local.numel():
                local.copy_(shard.select(whole))
    return model


def _make_drafts(modules: dict[nn.Module, str], skip: Iterable[str]) -> tuple[list[Slot], set[str]]:
    places: list[tuple[dict[str, Any], str, Tensor, str]] = [
        (holder, attribute, tensor, join(name, attribute))
        for module, name in modules.items()
        for holder in (module._parameters, module._buffers)
        for attribute, tensor in holder.items()
        if tensor is not None
    ]
    chosen = selected(_OPERATION, "skip", skip, [name for *_, name in places])
    kept = {id(tensor) for *_, tensor, name in places if name in chosen}
    drafts: dict[int, Draft] = {}
    for *_, tensor, name in places:
        if id(tensor) not in drafts:
            if id(tensor) not in kept or nn.parameter.is_lazy(tensor):
                _require_writable(name, tensor)
            learned = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
            learned = learned and tensor.numel() > 0
            drafts[id(tensor)] = Draft(name, tensor, keeps_values=id(tensor) in kept or not learned)
    require_distinct(_OPERATION, (draft.name for draft in drafts.values()))
    slots = [(holder, attribute, drafts[id(tensor)]) for holder, attribute, tensor, _ in places]
    return slots, {drafts[identity].name for identity in kept}


def _require_writable(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        problem = "is lazy, and has no shape yet. Run a forward pass first"
    elif _internals.device_of(tensor).type == "meta":
        problem = "is on the meta device. Call model.to_empty(device=...) first"
    elif is_marked_shard(tensor):
        problem = (
            "is a plain shard, so every rank would draw the same values. Skip it, and fill it "
            "with global_shape= and offset="
        )
    elif tensor.is_inference():
        problem = "was made in inference mode. Build the model outside it"
    elif isinstance(tensor, nn.Parameter) and not _is_dense(tensor):
        problem = (
            "is neither a dense tensor nor a DTensor. Initialise before converting, or skip it"
        )
    else:
        locate(f"{_OPERATION}: {name!r}", tensor)
        return
    raise ValueError(f"{_OPERATION}: {name!r} {problem}.")


def _is_dense(parameter: Tensor) -> bool:
    local = local_part(parameter)
    packed = hasattr(local, "__tensor_flatten__") or declared(parameter, "packed")
    return local.layout == torch.strided and not packed


@contextlib.contextmanager
def _with_stand_ins(slots: list[Slot]) -> Iterator[None]:
    try:
        for holder, attribute, draft in slots:
            holder[attribute] = draft.stand_in
        yield
    finally:
        for holder, attribute, draft in slots:
            holder[attribute] = draft.target


def _accepts_arguments(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def _initialisers(
    model: nn.Module, modules: dict[nn.Module, str], init: Initialiser | None
) -> Iterator[tuple[nn.Module, Initialiser]]:
    # Methods are looked up on the class, because wrappers forward attributes to what they wrap.
    for module in modules:
        for method in _internals.RESET_METHODS:
            reset = getattr(type(module), method, None)
            if reset is not None and _accepts_arguments(reset, 1):
                yield module, reset
                break

    # Each part of a composite transformers model is initialised by the nearest model above it.
    owners: dict[nn.Module, Any] = {}
    for module in model.modules():
        if _accepts_arguments(getattr(type(module), _internals.INIT_WEIGHTS, None), 2):
            owners |= dict.fromkeys(module.modules(), getattr(module, _internals.INIT_WEIGHTS))
    yield from ((module, owners[module]) for module in modules if module in owners)
    if init is not None:
        yield from ((module, init) for module in modules)


def _results(slots: list[Slot], drafting: Drafting) -> dict[Draft, Tensor | None]:
    """The full value of each tensor that was set, or None where its recorded writes suffice."""
    results: dict[Draft, Tensor | None] = {}
    for holder, attribute, draft in slots:
        value = holder.get(attribute)
        if not isinstance(value, Tensor) or value.shape != draft.memory.shape:
            raise ValueError(f"{_OPERATION}: an initialiser removed or reshaped {draft.name!r}.")
        is_replaced = drafting.draft_of(value) is not draft or not draft.is_covered_by(value)
        if is_replaced:
            drafting.materialize(value)
            results[draft] = value.detach()
        elif draft.materialized or draft.overwritten:
            results.setdefault(draft, draft.memory if draft.materialized else None)
    unset = [
        draft.name
        for draft in dict.fromkeys(draft for _, _, draft in slots)
        if not draft.keeps_values and (draft not in results or _has_nan(results[draft]))
    ]
    if unset:
        raise ValueError(
            f"{_OPERATION}: no initialiser sets all of {unset}. Set them in init=, a function of "
            "each module, or keep their values with skip=."
        )
    return results


def _has_nan(whole: Tensor | None) -> bool:
    return whole is not None and bool(whole.isnan().any())
