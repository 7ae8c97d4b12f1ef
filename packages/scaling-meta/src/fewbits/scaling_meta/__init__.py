"""FP8 and FP4 training, and the bookkeeping of its scales."""

from fewbits.kernels._shared import old_names as _old

from . import _old_names
from ._distributed.all_reduce import fp8_allreduce_hook
from ._distributed.clipping import clip_grad_norm_
from ._linear.layer import Float8Linear
from ._linear.recipes import FP4Recipe
from ._model.convert import convert, revert
from ._model.health import HealthMonitor
from ._model.levels import initialize
from ._model.plain import plain_state_dict
from ._model.report import report
from ._optim.adamw import AdamW
from ._scales.compute import compute_scale
from ._scales.dtypes import Dtypes
from ._scales.meta import ScalingMeta
from ._scales.model_state import ModelState, model_state
from ._scales.module import ScalingModule
from ._scales.tensor import ScalingTensor

__all__ = [
    "AdamW",
    "Dtypes",
    "FP4Recipe",
    "Float8Linear",
    "HealthMonitor",
    "ModelState",
    "ScalingMeta",
    "ScalingModule",
    "ScalingTensor",
    "clip_grad_norm_",
    "compute_scale",
    "convert",
    "fp8_allreduce_hook",
    "initialize",
    "model_state",
    "plain_state_dict",
    "report",
    "revert",
]

_old.keep_old_names(
    __name__,
    _old_names.OLD_NAMES,
    safe=["_dtypes:Dtypes", "_meta:ScalingMeta", "_tensor:ScalingTensor"],
)
