"""FP4, FP6 and FP8 weights, with fused matmuls."""

from fewbits.kernels import Scheme
from fewbits.kernels._shared import old_names as _old

from . import _old_names
from ._deepspeed.config import LoRAConfig, QuantizationConfig
from ._deepspeed.convert import from_deepspeed
from ._deepspeed.injection import Init, init_lora
from ._deepspeed.linear import LoRAOptimizedLinear, OptimizedLinear, QuantizedLinear
from ._deepspeed.matmul import matmul_fp8
from ._deepspeed.parameter import QuantizedParameter
from ._deepspeed.quantizer import FP_Quantize, Quantizer
from ._frameworks import call_stack as _call_stack  # noqa: F401 (registers the workarounds)
from ._model.checkpoint import load, save
from ._model.quantize import dequantize_model, quantize_model, quantize_transform, set_activations
from ._model.report import Report
from ._model.training import fake_quantize_model
from ._quality.budget import choose_schemes
from ._quality.evaluate import Evaluation, evaluate
from ._tensor.quantize import quantize
from ._tensor.quantized import QuantizedTensor

__all__ = [
    "Evaluation",
    "FP_Quantize",
    "Init",
    "LoRAConfig",
    "LoRAOptimizedLinear",
    "OptimizedLinear",
    "QuantizationConfig",
    "QuantizedLinear",
    "QuantizedParameter",
    "QuantizedTensor",
    "Quantizer",
    "Report",
    "Scheme",
    "choose_schemes",
    "dequantize_model",
    "evaluate",
    "fake_quantize_model",
    "from_deepspeed",
    "init_lora",
    "load",
    "matmul_fp8",
    "quantize",
    "quantize_model",
    "quantize_transform",
    "save",
    "set_activations",
]

_old.keep_old_names(__name__, _old_names.OLD_NAMES)
