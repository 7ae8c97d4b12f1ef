"""MS-AMP's interface. One namespace stands for ``msamp`` and its submodules."""

from .._scales.model_state import model_state
from .._scales.module import ScalingModule
from ._adam import DSAdam, LBAdam, LBAdamW, LBAdamWBase
from ._dtypes import Dtypes, Floating
from ._hooks import HookManager
from ._initialize import clip_grad_norm_, initialize
from ._linear import FP8Linear, LinearReplacer
from ._meta import ScalingMeta, TypeCast
from ._optimizer import LBOptimizer
from ._parameter import ScalingParameter
from ._tensor import ScalingTensor, patch_torch
from ._tensor_dist import TensorDist

__all__ = [
    "DSAdam",
    "Dtypes",
    "FP8Linear",
    "Floating",
    "HookManager",
    "LBAdam",
    "LBAdamW",
    "LBAdamWBase",
    "LBOptimizer",
    "LinearReplacer",
    "ScalingMeta",
    "ScalingModule",
    "ScalingParameter",
    "ScalingTensor",
    "TensorDist",
    "TypeCast",
    "clip_grad_norm_",
    "initialize",
    "model_state",
    "patch_torch",
]
