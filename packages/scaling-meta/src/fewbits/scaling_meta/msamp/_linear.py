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
from .._model.selection import obstacles
from .._scales.dtypes import Dtypes as QType
from .._scales.dtypes import require_qtype
from .._scales.model_state import model_state
from ._parameter import ScalingParameter, scale_in_place
from ._tensor_dist import TensorDist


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
        if weight_qtype is not None:
            _scale_weights("FP8Linear", self, weight_qtype)
        if use_bias:
            self.bias.data = self.bias.data.to(bias_type)
        _adapt(self)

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

        With a ``weight_qtype``, each weight turns into a ``ScalingParameter`` that is stored in it.
        """
        require_module("LinearReplacer.replace", model)
        if _is_replaced(model):
            originals, model = list(model.parameters()), copy.deepcopy(model)
            for param, original in zip(model.parameters(), originals, strict=True):
                vars(param).update(vars(original) | vars(param))
        return replace_in_place(model, weight_qtype, src_rank, group)


def _is_replaced(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and not getattr(module, "use_fp32_linear", False)


def replace_in_place(
    model: M, weight_qtype: QType | None = None, src_rank: int = 0, group: Any = None
) -> M:
    require_group("LinearReplacer.replace", group)
    if weight_qtype is not None:
        _scale_weights("LinearReplacer.replace", model, weight_qtype)
    convert(model, "delayed", skip=lambda _, module: not _is_replaced(module), group=group)
    layers = list(filter(_is_replaced, layers_of(model).values()))
    weights: list[Any] = [layer.weight for layer in layers]
    whole = [weight for weight in weights if not (weight.is_meta or is_dtensor(weight))]
    TensorDist.broadcast(whole, src_rank, group=group)
    for layer in layers:
        _adapt(layer)
    model_state.register_scaling_metas(model, group)
    return model


def _scale_weights(operation: str, model: nn.Module, qtype: QType) -> None:
    require_qtype(operation, qtype)
    left_out = obstacles(model)
    linears = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    weights = dict.fromkeys(
        layer.weight for layer in linears.values() if _is_replaced(layer) and layer not in left_out
    )
    for name, layer in linears.items():
        if layer.weight not in weights:
            continue
        if layer.weight.is_meta or is_dtensor(layer.weight):
            problem = "is sharded or on the meta device"
        elif layer in left_out or not _is_replaced(layer):
            problem = "is to stay in high precision, but is tied to an FP8 layer's"
        else:
            continue
        raise ValueError(f"{operation}: the weight of {name!r} {problem}. Leave weight_qtype out.")
    scale_in_place(operation, weights, qtype)


def _adapt(layer: Any) -> None:
    if not hasattr(layer, "weight_qtype"):
        layer.register_forward_pre_hook(_before_forward)
    layer.weight_qtype = layer.weight.qtype if isinstance(layer.weight, ScalingParameter) else None


def _before_forward(layer: Any, _: Any) -> None:
    if not isinstance(layer, Float8Layer):  # it was reverted
        return
    is_compiling = torch.compiler.is_compiling()
    if getattr(layer, "weight_qtype", None) is not None:
        _require_scaled_weight(layer, is_compiling)
    if not is_compiling:
        # MS-AMP replaces the class of DDP. Here the first forward pass under it finds the wrapper.
        send_gradients_in_fp8(_internals.active_ddp_module())


@_internals.disable_dynamo  # type: ignore[untyped-decorator]
def _require_scaled_weight(layer: Float8Layer, is_compiling: bool) -> None:
    if is_compiling:
        raise RuntimeError(
            "FP8Linear: torch.compile cannot trace a ScalingParameter. Leave weight_qtype out."
        )
    if not isinstance(layer.weight, ScalingParameter):
        raise RuntimeError(
            "FP8Linear: the weight is no longer a ScalingParameter, because sharding or an "
            "assignment replaced it. Leave weight_qtype out, or call LinearReplacer.replace again."
        )
    wrapper = _internals.active_ddp_module()
    if wrapper is not None and (wrapper.find_unused_parameters or wrapper.static_graph):
        raise RuntimeError(
            "FP8Linear: under DDP's find_unused_parameters or static_graph, a rank that skips a "
            "layer would not round its gradient as the others do. Leave weight_qtype out."
        )
