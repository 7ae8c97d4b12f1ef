"""The switch for transformers' ``Trainer``, and for the trainers built on it, such as TRL's."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel, TrainerCallback
from transformers.trainer_callback import ExportableState

from ._internals import UNSAVED_KEYS, WEIGHT_CONVERSIONS
from ._model.convert import layers_of, revert
from ._model.plain import modules_with_scales, scales_left_out
from ._model.selection import Recipes, Skip
from ._model.switch import DEFAULT_SKIP, Conversion, record_scales, restore_scales

__all__ = ["FewbitsCallback"]

# Parts of a module's name that its keys lack: torch's wrappers, and PEFT's once it is merged.
_WRAPPERS = re.compile(r"\b(_\w+_wrapped_module|_orig_mod|base_layer)\.")


class _SaveSettings:
    """What a transformers model's ``save_pretrained`` writes, in a checkpoint or a final model.

    Trainer resumes by ``load_state_dict``, so it would lose any weight that was saved in the layout
    of the family's hub checkpoints, as experts are.
    """

    def __init__(self, model: nn.Module) -> None:
        scales = {
            spelling
            for name, layer in modules_with_scales(model).items()
            for key in layer._scale_buffer_names()
            for spelling in (f"{name}.{key}", _WRAPPERS.sub("", f"{name}.{key}"))
        }
        others = set(getattr(model, UNSAVED_KEYS) or ()) - scales
        conversions = getattr(model, WEIGHT_CONVERSIONS, None)
        self.model = model
        self.for_checkpoint = {UNSAVED_KEYS: others, WEIGHT_CONVERSIONS: []}
        self.for_final_model = {UNSAVED_KEYS: others | scales, WEIGHT_CONVERSIONS: conversions}


class FewbitsCallback(TrainerCallback, ExportableState):
    """Converts the trainer's model. Checkpoints hold its scales, and the final model does not.

    The arguments are ``convert``'s. By default the output layer is skipped, if there is one, and
    PEFT's adapters always are. A model without ``save_pretrained``, or one that ``from_pretrained``
    has sharded, is reverted when training ends.
    """

    def __init__(self, recipe: Recipes, *, skip: Skip = DEFAULT_SKIP, **options: Any) -> None:
        self._conversion = Conversion("FewbitsCallback", recipe, skip, options)
        self._model = nn.Module()
        self._settings: list[_SaveSettings] = []
        self._hooks = contextlib.ExitStack()

    def _follow(self, model: nn.Module) -> None:
        self._save_final_models()  # gives back the settings that the new ones start from
        self._model = model
        self._settings = [
            _SaveSettings(module)
            for module in model.modules()
            if isinstance(module, PreTrainedModel)
        ]
        self._save_final_models()

    def _save_final_models(self) -> None:
        for settings in self._settings:
            vars(settings.model).update(settings.for_final_model)

    def on_init_end(self, *_: Any, model: nn.Module, **__: Any) -> None:
        self._conversion.apply(model)
        self._follow(model)

    def on_train_begin(self, args: Any, state: Any, *_: Any, model: nn.Module, **__: Any) -> None:
        # It is unconverted if model_init has made it, or if the callback was added late.
        is_late = not layers_of(model)
        if is_late or self._model not in model.modules():
            self._conversion.apply(model)
        if is_late:  # a resumed run will load its weights unconverted too, and under FSDP strictly
            self._hooks.push(scales_left_out(model))
        self._follow(model)
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {})
        if saved and state.global_step:
            restore_scales("FewbitsCallback", model, saved["record"])

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._save_final_models()  # in case the run is interrupted

    def on_step_end(self, *_: Any, **__: Any) -> None:
        for settings in self._settings:
            vars(settings.model).update(settings.for_checkpoint)

    def on_train_end(self, *_: Any, model: nn.Module, **__: Any) -> None:
        self._hooks.close()
        self._follow(model)  # the recipe may have changed on the way
        sharded = any(getattr(s.model.config, "distributed_config", None) for s in self._settings)
        if sharded or not (self._settings and hasattr(model, "save_pretrained")):
            revert(model)  # Trainer would save its whole state dict

    def state(self) -> dict[str, Any]:
        """Trainer keeps this in each checkpoint's ``trainer_state.json``."""
        return {"args": self._conversion.as_json(self._model), "record": record_scales(self._model)}
