"""The matmuls that torch has only on a GPU, for CPU tensors. Others go to torch's own.

Each call must first pass torch's rules for shapes, dtypes and strides, on the meta device.
"""

import torch
import torch.nn.functional as F

from fewbits.kernels import _internals
from fewbits.kernels._backends.cuda import cublas

_fp32_sums, _scaled_mm = cublas.fp32_sums, _internals.scaled_mm
_public_scaled_mm = getattr(F, "scaled_mm", None)
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]) * torch.tensor([[1], [-1]])


def install(monkeypatch):
    monkeypatch.setattr(cublas, "fp32_sums", fp32_sums)
    monkeypatch.setattr(_internals, "scaled_mm", scaled_mm)
    monkeypatch.setattr(F, "scaled_mm", public_scaled_mm, raising=False)


def on_meta(value):
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def check(function, *arguments, **options):
    return function(*map(on_meta, arguments), **{k: on_meta(v) for k, v in options.items()}).dtype


def fp32_sums(a, b):
    if a.is_cuda:
        return _fp32_sums(a, b)
    dtype = check(torch.mm, a, b, out_dtype=torch.float32)
    assert a.dtype == b.dtype != dtype
    return (a.double() @ b.double()).to(dtype)


def elements(codes):
    if codes.dtype == torch.float8_e4m3fn:
        return codes.double()
    both = codes.view(torch.uint8).long()
    return _E2M1.flatten()[torch.stack([both & 15, both >> 4], -1)].flatten(1).double()


def values(codes, scales):
    """One-byte scales are where cuBLAS's manual puts them, in its section on block scaling."""
    result = elements(codes)
    row, col = torch.arange(len(result))[:, None], torch.arange(result.shape[1])
    if scales.dtype == torch.float32:
        is_square = len(scales) != len(result)
        assert scales.stride() == ((scales.shape[1], 1) if is_square else (1, len(scales)))
        assert scales.shape[1] % 4 == 0
        return result * scales[row // 128 if is_square else row, col // 128]
    block = col // (16 if scales.dtype == torch.float8_e4m3fn else 32)
    tile = row // 128 * (block[-1] // 4 + 1) + block // 4
    return result * scales.double()[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4]


def scaled_mm(a, b, left, right, **options):
    if not a.is_cuda:
        dtype = check(
            _scaled_mm, a, b, left, right, **{k: v for k, v in options.items() if k != "out"}
        )
    if a.is_cuda or left.shape == (len(a), 1):  # a CPU has the kernel for scales of rows
        return _scaled_mm(a, b, left, right, **options)
    return (values(a, left) @ values(b.T, right.T if right.ndim == 2 else right).T).to(dtype)


def public_scaled_mm(a, b, left, left_kind, right, right_kind, *swizzles, output_dtype):
    """Its rule for the meta device forgets that a byte holds two codes, so the older one checks."""
    if a.is_cuda:
        arguments = a, b, left, left_kind, right, right_kind, *swizzles
        return _public_scaled_mm(*arguments, output_dtype=output_dtype)
    assert [each.name for each in (left_kind, right_kind, *swizzles)] == [
        *["BlockWise1x32"] * 2,
        *["SWIZZLE_32_4_4"] * 2,
    ]
    return scaled_mm(a, b, left, right, out_dtype=output_dtype)
