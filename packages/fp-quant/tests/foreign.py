"""One small weight in each layout of another tool, with the values that it stands for."""

from typing import Any, NamedTuple

import torch

E4M3 = torch.float8_e4m3fn
_GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_CODES = torch.arange(4 * 32).view(4, 32) * 7 % 17 % 16
_VALUES = torch.cat([_GRID, -_GRID])[_CODES]
FP4, FP8 = (_CODES[:, ::2] | _CODES[:, 1::2] << 4).to(torch.uint8), _VALUES.to(E4M3)
_SCALES = 2.0 ** torch.arange(8).view(4, 2)
_BY_16, _BY_ROW = _VALUES * _SCALES.repeat_interleave(16, 1), _VALUES * _SCALES[:, :1]
_EXPONENTS = (_SCALES[:, :1].log2() + 127).to(torch.uint8)
_QUARTER, _EIGHTH = torch.tensor(0.25), torch.tensor(0.125)
NVFP4 = {
    "up.weight": FP4,
    "up.weight_scale": _SCALES.to(E4M3),
    "up.weight_scale_2": _QUARTER,
    "up.input_scale": _EIGHTH,
}


class Folder(NamedTuple):
    settings: dict
    entries: dict
    values: torch.Tensor
    scheme: str
    activations: str | None = None
    input_scale: Any = None


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def compressed(inputs=None, **changes):
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs} | changes
    return {"quant_method": "compressed-tensors", "config_groups": {"g": group}}


def _pair(tensor):
    return torch.stack([tensor, tensor])


_FP4_GROUPS = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_V4 = {"up.weight": FP4.view(torch.int8), "up.scale": _EXPONENTS.view(torch.float8_e8m0fnu)}
_MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"up": {"quant_algo": "NVFP4"}}}
FOLDERS = {
    "modelopt nvfp4": Folder(modelopt("NVFP4"), NVFP4, _BY_16 / 4, "nvfp4", "nvfp4", 8),
    "modelopt fp8": Folder(
        modelopt("FP8"),
        {"up.weight": FP8, "up.weight_scale": _QUARTER, "up.input_scale": _EIGHTH},
        _VALUES / 4,
        *("fp8-tensor", "fp8", 0.125),
    ),
    "modelopt blocks": Folder(
        modelopt("FP8_PB_WO", group_size=16),
        {"up.weight": FP8, "up.weight_scale": _SCALES[0].view(1, 1, 2, 1)},
        _VALUES * _SCALES[0].repeat_interleave(16),
        "e4m3-nan:16x16:fp32",
    ),
    "modelopt stack": Folder(
        modelopt("NVFP4"),
        {
            "up_proj": _pair(FP4.T),
            "up_proj_weight_scale": _pair(_SCALES.T).to(E4M3),
            "up_proj_weight_scale_2": _QUARTER,
            "up_proj_input_scale": torch.tensor([0.5, 0.25]),
        },
        _pair(_BY_16.T / 4),
        *("nvfp4", "nvfp4", [2, 4]),
    ),
    "modelopt over deepseek": Folder(_BLOCKS | _MIXED, NVFP4, _BY_16 / 4, "nvfp4", "nvfp4", 8),
    "deepseek under modelopt": Folder(_BLOCKS | _MIXED, _V4, _BY_ROW, "mxfp4", "fp8-block"),
    "deepseek-v4 experts": Folder(_BLOCKS, _V4, _BY_ROW, "mxfp4", "fp8-block"),
    "deepseek-v4 blocks": Folder(
        _BLOCKS,
        {"up.weight": FP8, "up.scale": _V4["up.scale"][1:2]},
        _VALUES * 4,
        *("fp8-block", "fp8-block"),
    ),
    "static fp8": Folder(
        {"quant_method": "fp8", "activation_scheme": "static"},
        {"up.weight": FP8, "up.weight_scale_inv": _QUARTER, "up.activation_scale": _EIGHTH},
        _VALUES / 4,
        *("fp8-tensor", "fp8", 0.125),
    ),
    "mxfp8": Folder(
        {"quant_method": "mxfp8"},
        {"up.weight": FP8, "up.weight_scale_inv": _EXPONENTS},
        *(_BY_ROW, "mxfp8", "mxfp8"),
    ),
    "gpt-oss": Folder(
        {"quant_method": "mxfp4"},
        {"up_proj_blocks": _pair(FP4[:, None]), "up_proj_scales": _pair(_EXPONENTS)},
        *(_pair(_BY_ROW.T), "mxfp4"),
    ),
    "compressed w4a4": Folder(
        compressed(_FP4_GROUPS | {"dynamic": "local"}, weights=_FP4_GROUPS),
        {
            "up.weight_packed": FP4,
            "up.weight_scale": _SCALES.to(E4M3),
            "up.weight_global_scale": _QUARTER[None],
            "up.input_global_scale": _EIGHTH[None],
        },
        _BY_16 * 4,
        *("nvfp4", "nvfp4", 0.125),
    ),
}
