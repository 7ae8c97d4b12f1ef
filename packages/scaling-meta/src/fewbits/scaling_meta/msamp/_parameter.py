"""ScalingParameter, its FP8 gradient, and how a layer's weight becomes one."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _internals
from .._linear import ops
from .._linear.call import Call
from .._scales.dtypes import FORMATS
from .._scales.dtypes import Dtypes as QType
from .._scales.tensor import amax_of
from ._scaled_storage import StoredScaled, aten
from ._tensor import ScalingTensor, cast_afresh


class ScalingGradient(StoredScaled):
    """In E4M3, and in scaled fp16 while it accumulates: an E4M3 sum stops growing at 16 terms."""

    def _qtype_after(self, func: Any) -> QType:
        accumulates = func is aten.add_.Tensor and self.value.any()
        return QType.kfloat16 if accumulates else QType.kfloat8_e4m3


class ScalingParameter(StoredScaled):
    """A parameter that is stored as a copy of ``tensor``, and whose gradient is stored in FP8.

    Other operations read its decoded values, but ``F.linear`` runs the FP8 layer that holds it.
    As for any ``ScalingTensor``, ``==`` between two of them says whether they are the same object.
    """

    def __new__(cls, tensor: ScalingTensor, requires_grad: bool = True) -> ScalingParameter:
        if not isinstance(tensor, ScalingTensor):
            raise TypeError(
                f"ScalingParameter: takes a ScalingTensor, not a {type(tensor).__name__}."
            )
        return _parameter(tensor, torch.float32, requires_grad, {})

    def _set_up(self, requires_grad: bool, attributes: dict[str, Any]) -> ScalingParameter:
        vars(self).update(attributes | {"_stored": self._stored, _internals.IS_PARAMETER: True})
        self.requires_grad_().register_post_accumulate_grad_hook(_round_gradient)
        self.requires_grad_(requires_grad)
        return self

    def _view(self, codes: Tensor) -> StoredScaled:
        return StoredScaled._over(self._stored, codes, self.dtype)

    def __eq__(self, other: object) -> Any:
        return self is other if isinstance(other, ScalingParameter) else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return self is not other if isinstance(other, ScalingParameter) else super().__ne__(other)

    __hash__ = Tensor.__hash__

    def __reduce_ex__(self, protocol: Any) -> Any:
        attributes = {name: value for name, value in vars(self).items() if name != "_stored"}
        tensor = ScalingTensor(self.value, self.meta)
        return _parameter, (tensor, self.dtype, self.requires_grad, attributes)

    def __deepcopy__(self, memo: dict[int, Any]) -> ScalingParameter:
        *arguments, attributes = self.__reduce_ex__(None)[1]
        return _parameter(*arguments, copy.deepcopy(attributes, memo))  # type: ignore[call-arg]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
            if isinstance(weight := given["weight"], ScalingParameter):
                return _layer_holding(weight)._run(given["input"], weight, given.get("bias"), "")
        elif func is ops.linear:
            _show_input(*args)
        return _internals.no_torch_function(func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """A clone, and a copy on another device, keep the codes."""
        self, options = args[0], kwargs or {}
        if func in (aten.clone.default, aten._to_copy.default):
            device, dtype = options.get("device", self.device), options.get("dtype", self.dtype)
            if func is aten.clone.default or (device != self.device and dtype == self.dtype):
                return cls._holding(self._with(self.value.to(device, copy=True)), dtype)
        return super().__torch_dispatch__(func, types, args, kwargs)


def _parameter(
    tensor: ScalingTensor, dtype: torch.dtype, requires_grad: bool, attributes: dict[str, Any]
) -> ScalingParameter:
    own = ScalingTensor.clone(tensor)
    return ScalingParameter._holding(own, dtype)._set_up(requires_grad, attributes)


def _round_gradient(param: ScalingParameter) -> None:
    if param.qtype in FORMATS:
        raise RuntimeError(
            f"A ScalingParameter of {param.qtype} would lose most updates to rounding. Freeze it, "
            "or use Dtypes.kfloat16."
        )
    if param.grad is not None and not isinstance(param.grad, ScalingGradient):
        rounded = cast_afresh(param.grad, QType.kfloat8_e4m3)
        param.grad = ScalingGradient._holding(rounded, param.dtype)


def _layer_holding(weight: ScalingParameter) -> Any:
    for layer in ops.converted_layers():
        if isinstance(layer, nn.Linear) and layer.weight is weight:
            return layer
    raise ValueError(
        "F.linear: no FP8 layer holds this ScalingParameter, so it has no scaling metas. Pass "
        "weight.float(). In place of a reverted model, load its state dict into a new one."
    )


def _show_input(handle: Tensor, x: Tensor, _: Any, bias: Any, keep: bool, *rest: Any) -> None:
    call = Call(*rest)
    if keep and call.delayed and not _internals.is_in_backward():
        meta = ops.layer_of(handle, call.recipe).scaling_metas["input"]
        meta._synced_table(x.device).show(meta, amax_of(x))


def scale_in_place(operation: str, weights: Iterable[Tensor], qtype: QType) -> None:
    """Each stays the same object, so that ties hold and an existing optimizer goes on training."""
    pairs = {
        weight: ScalingParameter._holding(cast_afresh(weight.float(), qtype), weight.dtype)
        for weight in weights
    }
    with contextlib.ExitStack() as undo:
        for weight, other in pairs.items():
            try:
                torch.utils.swap_tensors(weight, other)
            except RuntimeError as error:
                raise RuntimeError(
                    f"{operation}: a weight is held by DDP, a graph or a view, which would keep "
                    "its old values. Give weight_qtype before the model is wrapped or run."
                ) from error
            undo.callback(torch.utils.swap_tensors, weight, other)
        undo.pop_all()
    for weight, old in pairs.items():
        assert isinstance(weight, ScalingParameter)
        weight._set_up(old.requires_grad, vars(old)).grad = old.grad
        _internals.attach_hooks_again(weight)
