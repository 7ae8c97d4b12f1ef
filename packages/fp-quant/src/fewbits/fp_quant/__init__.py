"""FP4, FP6 and FP8 weights, with fused matrix products."""

from fewbits.kernels import Scheme

from ._checkpoint import load, save
from ._deepspeed.config import LoRAConfig, QuantizationConfig
from ._deepspeed.convert import from_deepspeed
from ._deepspeed.linear import OptimizedLinear, QuantizedLinear
from ._deepspeed.parameter import QuantizedParameter
from ._deepspeed.quantizer import FP_Quantize
from ._model import dequantize_model, quantize_model
from ._quantize import quantize
from ._report import Report
from ._tensor import QuantizedTensor
from ._transform import quantize_transform

__all__ = [
    "FP_Quantize",
    "LoRAConfig",
    "OptimizedLinear",
    "QuantizationConfig",
    "QuantizedLinear",
    "QuantizedParameter",
    "QuantizedTensor",
    "Report",
    "Scheme",
    "dequantize_model",
    "from_deepspeed",
    "load",
    "quantize",
    "quantize_model",
    "quantize_transform",
    "save",
]
