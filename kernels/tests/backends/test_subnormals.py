"""What a thread's floating-point mode, and the sign of a NaN, may and may not change."""

import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from samples import DTYPES

from fewbits.kernels import (
    E4M3,
    E5M2,
    E8M0,
    Key,
    Scheme,
    adamw_step_,
    backend,
    cast_fp8,
    decode,
    dequantize_blocks,
    encode,
    keyed_dropout,
    largest_magnitudes,
    quantize_blocks,
)

IMPORT_PATH = [str(folder) for folder in Path(__file__).parents[:2]]

# Its own process, because threads keep the mode that they started with.
FLUSHING = """
import sys, torch
from fewbits.kernels import E8M0, backend, encode
from test_subnormals import digests, tiny_values
torch.set_num_threads(1)
x = tiny_values()
torch.set_num_threads(3)
if not torch.set_flush_denormal(True):
    sys.exit(77)
encode(x, E8M0)  # starts the other threads
for name in "cpu", "reference":
    with backend(name):
        print(digests(x))
print(torch.get_num_threads(), int((x[:100] * 1.5).view(torch.int32).count_nonzero()))
"""


def tiny_values():
    """The first hundred rows are subnormal. There are enough for several threads."""
    return (torch.arange(200 * 700, dtype=torch.int32) * 97).view(200, 700).view(torch.float32)


def digests(x):
    codes = torch.zeros_like(x, dtype=torch.uint8)
    results = {
        "encode": [encode(x, E8M0)],
        "decode": [decode(codes, E8M0)],
        "cast": cast_fp8(x, Scheme.parse("fp8"))[0][2:4],
        "maxima": [largest_magnitudes(x, lines=True)],
        "dropout": [keyed_dropout(x, 0.5, Key((1, 2)))],
        "adamw": [x.clone(), codes, torch.zeros_like(x, dtype=torch.bfloat16)],
    }
    options = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
    param, *moments = results["adamw"]
    adamw_step_(param, torch.full_like(x, 1e-19), *moments, step=1, noise=1, **options)
    for name in "nvfp4", "mxfp8", "fp8":
        packed, amax = quantize_blocks(x, Scheme.parse(name), scales="search")
        results[name] = packed.codes, packed.scales, amax, dequantize_blocks(packed)
    return {
        name: [zlib.crc32(tensor.view(-1).view(torch.uint8).numpy()) for tensor in tensors]
        for name, tensors in results.items()
    }


def test_flushing_changes_no_bit_on_any_thread_and_stays_on_for_torch(library):
    command = [sys.executable, "-c", f"import sys; sys.path[:1] = {IMPORT_PATH!r}{FLUSHING}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("torch cannot flush subnormals on this processor")
    expected = str(digests(tiny_values()))
    assert done.stdout.splitlines() == [expected, expected, "3 0"], done.stderr


@pytest.mark.native
def test_subnormals_give_the_references_bits(path):
    # The stand-alone programs always flush.
    actual = digests(tiny_values()[::20].contiguous())
    with backend("reference"):
        assert actual == digests(tiny_values()[::20].contiguous())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_code_of_a_nan_keeps_its_sign_unless_it_was_fp16(path, dtype):
    bits = torch.int32 if dtype == torch.float32 else torch.int16
    x = torch.tensor([[-1] * 35, [torch.iinfo(bits).max] * 35], dtype=bits).view(dtype)
    specified = 0x7F if dtype == torch.float16 else 0xFF
    for codes, magnitude in (
        (encode(x, E4M3), 0x7F),
        (encode(x, E5M2, rounding="stochastic", key=Key((1, 2))), 0x7F),
        (cast_fp8(x, Scheme.parse("mxfp8"))[0].codes, 0x7F),
        (quantize_blocks(x, Scheme.parse("mxfp8"))[0].codes, 0),  # the scale is the NaN
    ):
        expected = torch.tensor([[0x80 | magnitude] * 35, [magnitude] * 35], dtype=torch.uint8)
        assert torch.equal(codes & specified, expected & specified)
    assert decode(encode(x, E4M3), E4M3, dtype=dtype).isnan().all()
