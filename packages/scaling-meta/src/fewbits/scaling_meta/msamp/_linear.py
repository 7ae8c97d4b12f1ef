"""FP8Linear and LinearReplacer, over delayed scaling."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from fewbits.kernels._shared.protocol import is_dtensor

from .. import _internals
from .._distributed.ranks import require_group
from .._linear.layer import Float8Layer, Float8Linear
from .._model.convert import M, convert, layers_of, require_module
from .._model.levels import send_gradients_in_fp8
from .._scales.dtypes import Dtypes as QType
from .._scales.dtypes import require_qtype
from .._scales.model_state import model_state
from ._tensor import cast_afresh
from ._tensor_dist import TensorDist

_QTYPE = "_weight_qtype"  # on a parameter, for the optimizer
_SHARDED = "a sharded weight cannot have a weight_qtype. Leave it out."


class FP8Linear(Float8Linear):
    """A ``Float8Linear`` with delayed scaling. Converted linear layers are instances of it."""

    _original_class = nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        use_bias: bool = True,
        weight_qtype: QType | None = None,
        bias_type: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(in_features, out_features, use_bias, recipe="delayed")
        _require_room("FP8Linear", self.weight, weight_qtype)
        if use_bias:
            self.bias.data = self.bias.data.to(bias_type)
        _adapt(self, weight_qtype)

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return (cls is FP8Linear and Float8Layer in other.__mro__) or NotImplemented


class LinearReplacer:
    @staticmethod
    def replace(
        model: M, weight_qtype: QType | None = None, src_rank: int = 0, group: Any = None
    ) -> M:
        """Converts each ``nn.Linear`` that lacks a true ``use_fp32_linear`` to delayed scaling.

        A model that is itself one is copied, and any other is changed in place. The weights are
        broadcast from ``src_rank`` to the process ``group``, or to all ranks.

        With a ``weight_qtype``, weights are rounded to it now and after each step of an
        ``LBOptimizer``. They keep their own dtype, so this saves no memory.
        """
        require_module("LinearReplacer.replace", model)
        if _is_replaced(model):
            originals, model = list(model.parameters()), copy.deepcopy(model)
            for param, original in zip(model.parameters(), originals, strict=True):
                vars(param).update(vars(original))
        return replace_in_place(model, weight_qtype, src_rank, group)


def _is_replaced(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and not getattr(module, "use_fp32_linear", False)


def replace_in_place(
    model: M, weight_qtype: QType | None = None, src_rank: int = 0, group: Any = None
) -> M:
    require_group("LinearReplacer.replace", group)
    for module in filter(_is_replaced, model.modules()):
        _require_room("LinearReplacer.replace", module.weight, weight_qtype)
    convert(model, "delayed", skip=lambda _, module: not _is_replaced(module), group=group)
    layers = list(filter(_is_replaced, layers_of(model).values()))
    weights: list[Any] = [layer.weight for layer in layers]
    whole = [weight for weight in weights if not (weight.is_meta or is_dtensor(weight))]
    TensorDist.broadcast(whole, src_rank, group=group)
    for layer in layers:
        _adapt(layer, weight_qtype)
    model_state.register_scaling_metas(model, group)
    return model


def _require_room(operation: str, weight: Any, qtype: QType | None) -> None:
    if qtype is None:
        return
    require_qtype(operation, qtype)
    if is_dtensor(weight):
        raise ValueError(f"{operation}: {_SHARDED}")
    if torch.finfo(weight.dtype).eps > torch.finfo(qtype.value).eps:
        raise ValueError(
            f"{operation}: a weight of {weight.dtype} cannot hold values of {qtype}. Call "
            "model.float() first, or leave weight_qtype out."
        )


def _adapt(layer: Any, qtype: QType | None) -> None:
    if not hasattr(layer, "weight_qtype"):
        layer.register_forward_pre_hook(_before_forward)
    layer.weight_qtype = qtype
    setattr(layer.weight, _QTYPE, qtype)
    round_to_qtype_(layer.weight)


def _before_forward(layer: Any, _: Any) -> None:
    if torch.compiler.is_compiling():
        return
    qtype = None
    if isinstance(layer, Float8Layer):  # and not reverted
        # MS-AMP replaces the class of DDP. Here the first forward pass under it finds the wrapper.
        send_gradients_in_fp8(_internals.active_ddp_module())
        if (qtype := vars(layer)["weight_qtype"]) and layer._sharding.mesh is not None:
            raise ValueError(f"FP8Linear: {_SHARDED}")
    setattr(layer.weight, _QTYPE, qtype)  # a copy or a load may have replaced the parameter


@torch.no_grad()
def round_to_qtype_(param: Any) -> None:
    if (qtype := getattr(param, _QTYPE, None)) and qtype.value != param.dtype and not param.is_meta:
        param.copy_(cast_afresh(param, qtype).float())
