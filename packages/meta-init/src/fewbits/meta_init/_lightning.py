"""Makes Lightning's Trainer materialize a deferred model, as it did while it had this feature.

Otherwise it would train the record, and compute every earlier step again to read each loss.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ._internals import CONFIGURE_MODEL, TRAINER_CALL_MODULES
from ._materialize.api import materialize_module
from ._materialize.discovery import cells_of


class _ThenMaterialize(NamedTuple):
    """``configure_model`` comes first, since it may shard the model or load a checkpoint."""

    configure: Callable[[Any], None]

    def __call__(self, trainer: Any) -> None:
        self.configure(trainer)
        model = trainer.lightning_module
        if any(map(cells_of, (*model.parameters(), *model.buffers()))):
            materialize_module(model)


def extend_trainers() -> None:
    """Only if Lightning is imported. It has no public hook between that method and DDP."""
    for calls in map(sys.modules.get, TRAINER_CALL_MODULES):
        configure = getattr(calls, CONFIGURE_MODEL, None)
        if configure is not None and not isinstance(configure, _ThenMaterialize):
            setattr(calls, CONFIGURE_MODEL, _ThenMaterialize(configure))
