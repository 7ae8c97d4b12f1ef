"""FP8 training, and the bookkeeping of its scales."""

from ._adamw import AdamW
from ._all_reduce import fp8_allreduce_hook
from ._clipping import clip_grad_norm_
from ._convert import convert, revert
from ._dtypes import Dtypes
from ._health import HealthMonitor
from ._levels import initialize
from ._linear import Float8Linear
from ._meta import ScalingMeta
from ._module import ScalingModule
from ._report import report
from ._scale import compute_scale
from ._state import ModelState, model_state
from ._tensor import ScalingTensor

__all__ = [
    "AdamW",
    "Dtypes",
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
    "report",
    "revert",
]
