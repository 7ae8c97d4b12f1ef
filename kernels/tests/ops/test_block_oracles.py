"""Block quantization against libraries that we did not write."""

import ml_dtypes
import numpy as np
import pytest
import torch
from samples import weights

from fewbits.kernels import Scheme, dequantize_blocks, quantize_blocks


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("mxfp4", "mxfp4_e2m1"),
        ("mxfp6", "mxfp6_e2m3"),
        ("mxfp6-e3m2", "mxfp6_e3m2"),
        ("mxfp8", "mxfp8_e4m3"),
    ],
)
def test_mx_schemes_equal_gfloat(path, name, oracle):
    import gfloat.formats

    oracle = getattr(gfloat.formats, f"format_info_{oracle}")
    x = weights(20, 32, dtype=torch.bfloat16).float()
    rows = [gfloat.quantize_block(oracle, r, gfloat.compute_scale_amax) for r in x.double().numpy()]
    assert torch.equal(
        dequantize_blocks(quantize_blocks(x, Scheme.parse(name))[0]),
        torch.tensor(np.array(rows)).float(),
    )


def test_nvfp4_equals_its_recipe_in_ml_dtypes(path):
    x = weights(64, 16).numpy()
    divisor = np.float32(448 * 6) / np.abs(x).max()
    scales = (np.abs(x).max(1, keepdims=True) / 6 * divisor).astype(ml_dtypes.float8_e4m3fn)
    scaled = x / (scales.astype(np.float32) / divisor)
    codes = scaled.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    packed, _ = quantize_blocks(torch.from_numpy(x), Scheme.parse("nvfp4"))
    assert packed.global_scale == divisor
    assert np.array_equal(packed.scales, scales.view(np.uint8))
    assert np.array_equal(packed.codes, codes[:, ::2] | codes[:, 1::2] << 4)
