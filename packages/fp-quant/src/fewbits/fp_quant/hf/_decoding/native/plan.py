"""One thread's program for one model, which is made again whenever the model has changed."""

from __future__ import annotations

import sys
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from fewbits.kernels._decoder import obstacle, watch

from ...._internals import CHILDREN, FORWARD_HOOKS, FORWARD_PRE_HOOKS, PARAMETERS
from ...._tensor.quantized import QuantizedTensor
from ..conditions import observer
from .describe import UnsupportedError
from .program import Program
from .trial import require_agreement

_TABLES = CHILDREN, PARAMETERS, FORWARD_HOOKS, FORWARD_PRE_HOOKS
_forward_of = attrgetter("forward")


class _Watch:
    """Notices a change to anything that describes the model. The decoder watches its tensors."""

    def __init__(self, model: Any) -> None:
        modules, parameters = list(model.modules()), list(model.parameters())
        quantized = [p for p in parameters if isinstance(p, QuantizedTensor)]
        rotary = getattr(getattr(model, "model", None), "rotary_emb", None)  # read in each call
        owners = [*modules, *quantized, model.config, sys.modules[type(model).__module__]]
        tables = [vars(owner) for owner in owners if owner is not rotary]
        tables += [vars(module)[name] for module in modules for name in _TABLES]
        self._is_unchanged = watch(tables, [*modules, *parameters, model.config])
        self._classes, self._settings = list(set(map(type, modules))), vars(model.config)
        self._others = self._read_others()

    def _read_others(self) -> list[object]:
        return [*map(_forward_of, self._classes), *(self._settings.get("layer_types") or ())]

    def is_current(self) -> bool:
        return self._is_unchanged() and self._read_others() == self._others


class NativePlan:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._watch: _Watch | None = None
        self._program: Program | str = ""

    def program(self, *, retry: bool) -> Program:
        """A refusal stands until a module changes or ``retry`` is set, since reading is slow."""
        if reason := obstacle():
            raise UnsupportedError(reason)
        program = self._program
        if not (
            self._watch is not None
            and self._watch.is_current()
            and (not retry if isinstance(program, str) else program.decoder.is_current())
        ):
            self.close()
            # The watch comes first, so that a change in the meantime is noticed.
            self._watch, self._program, changes = None, "", _Watch(self._model)
            try:
                program = Program(self._model)
                program.require_speed()
                require_agreement(self._model)
            except UnsupportedError as error:
                program = str(error)
            self._watch, self._program = changes, program
        if isinstance(program, str):
            raise UnsupportedError(program)
        program.require_speed()
        return program

    def close(self) -> None:
        """Leaves every cache an ordinary one."""
        if not isinstance(self._program, str):
            self._program.close()

    def run(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if reason := observer():
            raise UnsupportedError(reason)
        tokens = args[0] if args else named.get("input_ids")
        is_prompt = type(tokens) is Tensor and tokens.shape[1:] != (1,)
        return self.program(retry=is_prompt)(args, named)
