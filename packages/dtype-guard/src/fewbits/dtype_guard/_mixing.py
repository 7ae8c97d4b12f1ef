"""Where a guarded module's dtype meets that of the rest of its model."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from ._damage import is_frequency_name
from ._internals import GatheredDtypes, children_of
from ._output_cast import output_cast_of
from ._slots import Slot, modules_of, slots_of, user_of
from ._trial import trial


def model_dtype(
    slots: list[Slot], guarded: Collection[Slot], gathered: GatheredDtypes
) -> torch.dtype | None:
    """That of most parameters in the modules that guard nothing, and so that of the activations."""
    guarding = {slot.owner_id for slot in guarded}
    sizes: Counter[torch.dtype] = Counter()
    for slot in slots:
        tensor = slot.tensor
        if slot.is_parameter and slot.owner_id not in guarding and tensor is not None:
            dtype = gathered.get((slot.owner_id, slot.attribute)) or tensor.dtype
            sizes[dtype] += tensor.size().numel() if tensor.is_floating_point() else 0
    return (+sizes).most_common(1)[0][0] if sizes.total() else None


def required_dtype(module: nn.Module, guarded: Collection[Slot]) -> torch.dtype | None:
    """The dtype that a wholly guarded module needs its inputs in, if it has such a need.

    Matmuls and torch's own layers do. A norm that is written out promotes its operands itself.
    """
    held = {
        slot: tensor
        for slot in slots_of(module)
        if (tensor := slot.tensor) is not None and tensor.is_floating_point()
    }
    dtypes = {tensor.dtype for tensor in held.values()}
    is_strict = any(
        (slot.is_parameter and tensor.ndim > 1) or _is_torch_layer(slot.owner)
        for slot, tensor in held.items()
    )
    is_whole = len(dtypes) == 1 and all(slot in guarded for slot in held)
    return dtypes.pop() if is_strict and is_whole else None


def _is_torch_layer(module: nn.Module) -> bool:
    bases = (kind for kind in type(module).__mro__ if kind is not nn.Module)
    return any(kind.__module__.startswith("torch.nn.modules.") for kind in bases)


def predicted_errors(
    root: nn.Module, guarded: Collection[Slot], gathered: GatheredDtypes
) -> Iterator[tuple[str, torch.dtype, str]]:
    """The guarded tensors that would stop a forward pass, with the model's dtype and the cure."""
    if not guarded or (dtype := model_dtype(slots_of(root), guarded, gathered)) is None:
        return
    unlike: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for slot in guarded:
        tensor = slot.tensor
        if tensor is None or not tensor.is_floating_point() or is_frequency_name(slot.attribute):
            continue  # Models expect their angles in float32.
        if (gathered.get((slot.owner_id, slot.attribute)) or tensor.dtype) != dtype:
            unlike[user_of(slot)][slot.name] = tensor
    modules = dict(modules_of(root))
    adapted: set[int] = set()  # the modules that get their inputs in their own dtype
    casts_back: dict[int, bool] = {}
    for prefix, module in modules.items():
        output_cast = output_cast_of(module)
        if output_cast and output_cast.own_dtype:
            adapted.update(map(id, module.modules()))
        if prefix not in unlike or id(module) in adapted:
            continue
        tensor = next(iter(unlike[prefix].values()))
        outcome = trial(module, tensor, dtype, gathered)
        if outcome == "refuses":
            detail = "expect a dtype error in its module; guard all of that with cast_outputs=True"
        elif outcome == "promotes" and prefix and not output_cast:
            parent = modules["".join(prefix[:-1].rpartition(".")[:2])]
            if id(parent) not in casts_back:
                # A wrapper such as DDP has one child. It must not run, since it communicates.
                is_wrapper = len(children_of(parent)) == 1
                outcome = "unknown" if is_wrapper else trial(parent, tensor, dtype, gathered)
                casts_back[id(parent)] = outcome == "keeps"
            if casts_back[id(parent)]:
                continue
            detail = "expect a dtype error after its module; guard it with cast_outputs=True"
        else:
            continue
        yield from ((name, dtype, detail) for name in unlike[prefix])
