"""Finds a folder's quantization settings, and the layout that their ``quant_method`` names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .base import Layout, Settings
from .compressed_tensors import CompressedTensors
from .fp8 import Fp8
from .gpt_oss import GptOss
from .modelopt import ModelOpt

# Keys of config.json. Early compressed-tensors used the second.
SETTINGS_KEYS = "quantization_config", "compression_config"
_LAYOUTS: dict[str, type[Layout]] = {
    **{layout.METHOD: layout for layout in (CompressedTensors, Fp8, GptOss, ModelOpt)},
    **dict.fromkeys(["mxfp8", "fbgemm_fp8"], Fp8),
    "compressed_tensors": CompressedTensors,
}
_INTEGER_METHODS = {
    "auto-round": "AutoRound",
    "awq": "AWQ",
    "bitnet": "BitNet",
    "eetq": "EETQ",
    "gptq": "GPTQ",
    "hqq": "HQQ",
    "marlin": "Marlin",
    "w8a8_int8": "W8A8",
}


def settings_of(
    config: Settings, read_modelopt_file: Callable[[], Settings | None] = lambda: None
) -> Settings | None:
    """From config.json, which ModelOpt's own file completes or stands in for."""
    inner = config.get("text_config")
    found = (
        holder.get(key)
        for holder in (config, inner if isinstance(inner, dict) else {})
        for key in SETTINGS_KEYS
    )
    settings: Any = next(filter(None, found), None)
    if not isinstance(settings, dict | None):
        raise ValueError("its quantization_config is not a JSON object")
    if settings is not None and not _is_modelopt(settings):
        return settings
    sources = [_flattened(each) for each in (read_modelopt_file(), settings) if each is not None]
    algorithms = [str(each["quant_algo"]).upper() for each in sources if "quant_algo" in each]
    if len(set(algorithms)) > 1:
        raise ValueError(
            "its hf_quant_config.json says {!r:.80}, but its config.json says {!r:.80}".format(
                *algorithms
            )
        )
    merged = {key: value for each in sources for key, value in each.items()}
    return {"quant_method": ModelOpt.METHOD} | merged if sources else None


def _flattened(settings: Settings) -> Settings:
    inner = settings.get("quantization")
    return settings | inner if isinstance(inner, dict) else settings


def _is_modelopt(settings: Settings) -> bool:
    method = str(settings.get("quant_method") or "").lower()
    is_compatible = method in ("", Fp8.METHOD) and "quant_algo" in _flattened(settings)
    return is_compatible or method.startswith(ModelOpt.METHOD)


def _described(settings: Settings) -> str:
    method, bits = settings.get("quant_method"), settings.get("bits") or settings.get("w_bit")
    if settings.get("load_in_4bit"):
        return f"bitsandbytes' 4-bit format {settings.get('bnb_4bit_quant_type', 'fp4')!r:.20}"
    if settings.get("load_in_8bit"):
        return "bitsandbytes' integer format, int8"
    if name := _INTEGER_METHODS.get(str(method).lower()):
        return f"{method!r}, {name}'s {f'int{bits}' if isinstance(bits, int) else 'integer'} format"
    if method is None and isinstance(bits, int):
        return f"a {bits}-bit format that names no quant_method, as MLX's do"
    return f"{method!r:.80}"


def layout_for(settings: Settings) -> Layout:
    """Raises ValueError for settings that we cannot run, and names their format."""
    method = (
        ModelOpt.METHOD if _is_modelopt(settings) else str(settings.get("quant_method")).lower()
    )
    if method not in _LAYOUTS:
        raise ValueError(
            f"it is quantized with {_described(settings)}. Only the floating-point formats of "
            "fewbits, compressed-tensors, ModelOpt, DeepSeek (fp8) and gpt-oss (mxfp4) can be "
            "read. Start from the unquantized model"
        )
    return _LAYOUTS[method](settings)
