"""What only the emulator can show without a GPU, and that it notices faults."""

import functools

import numpy as np
import pytest
import torch
from cuda_emulator import ALWAYS_FUSED, EMULATED_GPUS, Emulator
from cuda_tools import KERNELS
from samples import NAMED, SCHEMES, assert_within_bound, weights

from fewbits.kernels import (
    E4M3,
    Scheme,
    backend,
    decode,
    dequantize_blocks,
    encode,
    grouped_linear,
    packed_linear,
    quantize_blocks,
)
from fewbits.kernels._backends.cuda import compiler
from fewbits.kernels._backends.cuda.launch import Gpu

pytestmark = pytest.mark.cuda_tools

FAULTS = {
    "linear_few.cu": ("  __syncthreads();\n", ""),
    "linear_many.cu": ("      finish_copies();\n", ""),
    "dequantize.cu": ("at.row >= rows", "at.row > rows"),
    "elementwise.cu": ("values.load(x, first, count - first)", "values.load(x, first + 1, 16)"),
}


def packed_on_the_reference(rows, cols, scheme=NAMED[0]):
    with backend("reference"):
        packed, _ = quantize_blocks(weights(rows, cols, seed=1), scheme)
        return packed, dequantize_blocks(packed)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory, runners):
    runners("emulated")
    sources = dict(compiler.sources())
    for file, (right, wrong) in FAULTS.items():
        assert sources[file].count(right) == 1
        sources[file] = sources[file].replace(right, wrong)
    kernels = [kernel for kernel in KERNELS if kernel.file in FAULTS]
    emulator = Emulator(tmp_path_factory.mktemp("faulty"), sources, "-O0", kernels)
    yield emulator
    emulator.close()


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        pytest.param(lambda x, w: packed_linear(x[:1], w), "a race", id="missing barrier"),
        pytest.param(packed_linear, "a race", id="missing wait for a copy"),
        pytest.param(lambda x, w: dequantize_blocks(w), "heap-buffer-overflow", id="row too many"),
        pytest.param(lambda x, w: encode(x, E4M3), "misaligned address", id="index off by one"),
    ],
)
def test_a_planted_fault_is_caught(faulty, runners, reroute, call, complaint):
    x, (packed, _) = weights(40, 256, dtype=torch.bfloat16), packed_on_the_reference(16, 256)
    reroute(EMULATED_GPUS["sm_80"], runners("emulated").run)
    call(x, packed)
    reroute(EMULATED_GPUS["sm_80"], faulty.run)
    with pytest.raises(AssertionError, match=complaint):
        call(x, packed)


@pytest.mark.parametrize("scheme", [*NAMED[:3], *SCHEMES[-8:-6], SCHEMES[-1]], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_tiling_is_within_the_bound(runners, reroute, scheme, dtype):
    tilings = set()

    def run(launch, *arguments):
        tilings.add((launch.kernel.name, launch.config.row_tiles, launch.config.token_tiles))
        runners("emulated").run(launch, *arguments)

    reroute(Gpu(89, 2), run)
    for tokens, rows, cols in (
        (3, 70, 1184),
        (11, 70, 1184),
        (31, 37, 160),
        (35, 261, 160),
        (97, 37, 288),
        (195, 9, 288),
    ):
        (packed, weight), bias = packed_on_the_reference(rows, cols, scheme), weights(rows)
        x = weights(tokens, cols, dtype=dtype)
        assert_within_bound(packed_linear(x, packed, bias), x, weight, bias)
    if (str(scheme), dtype) == ("nvfp4", torch.bfloat16):
        few = {("linear_few", *tiles) for tiles in [(2, 1), (4, 2), (2, 4)]}
        assert tilings == few | {("linear_many", *tiles) for tiles in [(2, 8), (2, 16), (1, 32)]}


@pytest.mark.parametrize("expert", [-1, 3, 1 << 32])
def test_an_expert_out_of_range_is_a_device_side_assertion(runners, reroute, expert):
    reroute(EMULATED_GPUS["sm_80"], runners("emulated").run)
    packed, _ = packed_on_the_reference(4, 32)
    with pytest.raises(AssertionError, match="experts must be from 0 to num_experts"):
        grouped_linear(weights(2, 32), packed, torch.tensor([0, expert]), num_experts=2)


class TestIndexesPast2To32:
    """Only the last thread block runs, and the sizes give it the end of the tensor."""

    TAIL = torch.tensor([6.0, -3.0, 3.0, -1.5], dtype=torch.bfloat16)
    COLS = 512

    @pytest.fixture
    def x(self, runners, reroute):
        reroute(
            Gpu(90, 512, ALWAYS_FUSED), functools.partial(runners("emulated").run, tail=1 << 16)
        )
        x = torch.from_numpy(np.zeros((1 << 32) + (1 << 26), np.int16)).view(torch.bfloat16)
        x[-4:] = self.TAIL
        return x

    def test_encode_and_decode(self, x):
        assert torch.equal(decode(encode(x, E4M3), E4M3, dtype=x.dtype)[-4:], self.TAIL)

    @pytest.mark.parametrize("name", ["nvfp4", "fp8-tensor"])
    def test_one_long_row(self, x, name):
        packed, amax = quantize_blocks(x[None], Scheme.parse(name))
        assert amax == 6
        if packed.global_scale is not None:  # the first thread block stores it
            packed.global_scale.fill_(448)
        else:
            packed.scales.fill_(6 / 448)
        assert torch.equal(dequantize_blocks(packed, dtype=x.dtype)[0, -4:], self.TAIL)

    def test_many_rows(self, x):
        packed, _ = quantize_blocks(x.view(-1, self.COLS), Scheme.parse("mxfp8"))
        assert torch.equal(dequantize_blocks(packed, dtype=x.dtype)[-1, -4:], self.TAIL)
        for tokens, dtype in (1, torch.float32), (1, x.dtype), (513, x.dtype):
            out = packed_linear(torch.ones(tokens, self.COLS, dtype=dtype), packed)
            assert out[-1, -2:].tolist() == [0, 4.5]
