"""Loads the support for a framework, if the program has imported that framework."""

from __future__ import annotations

import sys
from types import ModuleType

from torch import nn

from .._frameworks.saving import wrap_dequantizing_saves


def _transformers_support() -> ModuleType | None:
    if "transformers.modeling_utils" not in sys.modules:
        return None
    try:
        from ..hf import _model_patches
    except ImportError:  # quantizing works with any release; only the plug-in needs a recent one
        return None
    return _model_patches


def support_frameworks(model: nn.Module) -> None:
    """Call it when a model has got quantized weights, or is about to."""
    if support := _transformers_support():
        support.prepare_model(model)
    else:
        wrap_dequantizing_saves()


def forget_quantization(model: nn.Module) -> None:
    """Call it when a model has no quantized weight left."""
    if support := _transformers_support():
        support.restore_model(model)
