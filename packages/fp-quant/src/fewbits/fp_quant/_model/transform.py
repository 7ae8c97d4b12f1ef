"""Quantizes a model's weights one by one, as something else makes or loads them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from .._slots import refuse_shards, remember_if_frozen, slots_of
from .._tensor.quantize import ScaleRule, check_scale_rule
from .._weights.choices import SchemeOrMapping, choose_weights
from .frameworks import support_frameworks


def quantize_transform(
    model: nn.Module,
    scheme: SchemeOrMapping,
    *,
    skip: str | Iterable[str] = (),
    scales: ScaleRule = "search",
) -> Callable[[str, Tensor], Tensor]:
    """``quantize_model`` for a model without values: a ``transform=`` for ``materialize_module``.

    It takes the same weights and gives the same bytes. The function gets a parameter's name in
    ``model`` and its values, and raises ValueError if ``model`` has no such parameter.
    """
    check_scale_rule("quantize_transform", scales)
    refuse_shards(slots_of(model, "quantize_transform"), "quantize_transform")
    plan = choose_weights(model, scheme, skip, scales)
    chosen = {slot.name: (group, choice) for group, choice in plan.chosen for slot in group}
    parameters = model.named_parameters(remove_duplicate=False)
    shapes = {name: parameter.shape for name, parameter in parameters}
    support_frameworks(model)

    def transform(name: str, tensor: Tensor) -> Tensor:
        if shapes.get(name) != tensor.shape:
            raise ValueError(
                f"quantize_transform: {name!r} of shape {tuple(tensor.shape)} is not a parameter "
                "of the model. Make the transform from the module that you materialize."
            )
        if name not in chosen:
            return tensor
        group, choice = chosen[name]
        weight = choice.quantize("quantize_transform", name, tensor)
        remember_if_frozen(group)
        return nn.Parameter(weight, requires_grad=False)

    return transform
