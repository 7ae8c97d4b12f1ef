"""Quantizes a model's weights one by one, as something else makes or loads them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from .._frameworks.saving import support_frameworks
from .._slots import refuse_shards, remember_if_frozen, slots_of
from .._tensor.quantize import ScaleRule, check_scale_rule, quantize_weight
from .._weights.selection import stores_inputs_first
from .quantize import SchemeOrMapping, choose_weights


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
    chosen = {
        slot.name: choice for choice in choose_weights(model, scheme, skip)[0] for slot in choice[0]
    }
    parameters = model.named_parameters(remove_duplicate=False)
    shapes = {name: parameter.shape for name, parameter in parameters}
    support_frameworks(model)

    def transform(name: str, tensor: Tensor) -> Tensor:
        subject = f"quantize_transform: {name!r}"
        if shapes.get(name) != tensor.shape:
            raise ValueError(
                f"{subject} of shape {tuple(tensor.shape)} is not a parameter of the model. Make "
                "the transform from the module that you materialize."
            )
        if name not in chosen:
            return tensor
        group, its_scheme = chosen[name]
        advice = f" Repair the checkpoint or pass skip=[{name!r}]."
        transposed = stores_inputs_first(group[0])
        weight = quantize_weight(tensor, its_scheme, scales, transposed, subject, advice)
        remember_if_frozen(group)
        return nn.Parameter(weight, requires_grad=False)

    return transform
