"""The switch for Lightning's ``Trainer`` and for Fabric."""

from __future__ import annotations

import functools
from typing import Any

from lightning import fabric, pytorch
from torch import nn

from ._model.plain import plain_state_dict
from ._model.selection import Recipes, Skip
from ._model.switch import DEFAULT_SKIP, Conversion, record_scales, restore_scales

__all__ = ["FewbitsPrecision"]

_PRECISIONS = "32-true", "bf16-mixed", "bf16-true"


def _own_plugin(framework: Any, precision: str) -> Any:
    if precision == "bf16-mixed":
        return framework.plugins.MixedPrecision(precision, "cpu")
    if precision == "bf16-true":
        return framework.plugins.HalfPrecision(precision)
    return framework.plugins.Precision()


class FewbitsPrecision(pytorch.plugins.Precision):
    """A plugin that converts the model when Trainer or Fabric sets it up.

    ``precision`` is that of everything else in the model, since Lightning takes no ``precision=``
    beside a plugin. The other arguments are ``convert``'s. By default the output layer is skipped,
    if there is one, and PEFT's adapters always are.
    """

    def __init__(
        self,
        recipe: Recipes,
        *,
        skip: Skip = DEFAULT_SKIP,
        precision: str = "32-true",
        **options: Any,
    ) -> None:
        if precision not in _PRECISIONS:
            raise ValueError(
                f"FewbitsPrecision: precision must be one of {', '.join(_PRECISIONS)}, not "
                f"{precision!r}."
            )
        super().__init__()
        self.precision = precision
        self._conversion = Conversion("FewbitsPrecision", recipe, skip, options)
        self._model = nn.Module()
        # Trainer and Fabric call the same methods with other arguments. Only Trainer connects.
        self._plugin = _own_plugin(fabric, precision)

    def convert_module(self, module: nn.Module) -> nn.Module:
        self._conversion.apply(module)
        converted: nn.Module = self._plugin.convert_module(module)
        self._model = converted
        return converted

    def connect(self, model: nn.Module, optimizers: Any, lr_schedulers: Any) -> Any:
        self._plugin = _own_plugin(pytorch, self.precision)
        module: Any = self._model
        strategy = module.trainer.strategy
        # Such a strategy loads the weights before conversion, and this plugin's state after it.
        if not strategy.restore_checkpoint_after_setup:
            strategy.lightning_module_state_dict = functools.partial(plain_state_dict, module)
        return model, optimizers, lr_schedulers

    def state_dict(self) -> dict[str, Any]:
        return record_scales(self._model)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        restore_scales("FewbitsPrecision", self._model, state_dict)

    def forward_context(self) -> Any:
        if self.precision == "bf16-mixed":  # a plugin is never told the accelerator
            self._plugin.device = next((p.device.type for p in self._model.parameters()), "cpu")
        return self._plugin.forward_context()

    def tensor_init_context(self) -> Any:
        return self._plugin.tensor_init_context()

    def module_init_context(self) -> Any:
        return self._plugin.module_init_context()

    def convert_input(self, data: Any) -> Any:
        return self._plugin.convert_input(data)

    def convert_output(self, data: Any) -> Any:
        return self._plugin.convert_output(data)

    def pre_backward(self, *args: Any, **kwargs: Any) -> Any:
        return self._plugin.pre_backward(*args, **kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        self._plugin.backward(*args, **kwargs)

    def post_backward(self, *args: Any, **kwargs: Any) -> Any:
        return self._plugin.post_backward(*args, **kwargs)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._plugin.optimizer_step(*args, **kwargs)
