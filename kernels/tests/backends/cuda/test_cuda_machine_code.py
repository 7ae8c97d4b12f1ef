"""Compiles what the launcher asks for, for every architecture, and reads the machine code."""

import ctypes
import functools
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda_tools import KERNELS, cuobjdump, disassemble, instructions_of, toolkit_file
from samples import DTYPES, NAMES

from fewbits.kernels import (
    E2M1,
    E4M3,
    Key,
    Scheme,
    adamw_step_,
    cast_fp4,
    cast_fp8,
    decode,
    dequantize_blocks,
    encode,
    grouped_linear,
    keyed_dropout,
    keyed_normal_,
    keyed_uniform_,
    packed_linear,
    philox4x32,
    quantize_blocks,
)
from fewbits.kernels._activations import InputRounding
from fewbits.kernels._backends.cuda import activations, compiler, cublas, launch, scaled
from fewbits.kernels._backends.structs import ACTIVATION_IDS, describe_format

pytestmark = pytest.mark.cuda_tools

ARCHITECTURES = [80, 86, 89, 90, 100, 120]
# What every architecture from sm_80 on gives a thread block that asks.
MOST_SHARED_BYTES = 99 << 10
SIDE = 8192
ON_TENSOR_CORES = launch.LINEAR_FEW, launch.LINEAR_MANY, launch.LINEAR_TRANSPOSED
MOSTLY_WRITING = (
    launch.DEQUANTIZE_MATRIX,
    launch.DECODE_VALUES,
    launch.DRAW_UNIFORM,
    launch.DRAW_NORMAL,
    launch.PHILOX_COUNTERS,  # which reads only the low half of each int64
)


@pytest.fixture(autouse=True)
def _no_matmuls_of_torch(reroute, monkeypatch):
    monkeypatch.setattr(cublas, "fp32_sums", lambda a, b: torch.empty(len(a), b.shape[1]))
    monkeypatch.setattr(cublas, "linear_in_fp32", lambda *_: None)
    monkeypatch.setattr(scaled, "serves", lambda *_: False)


def use(name, dtype=torch.bfloat16, scales="absmax", tokens=(), cols=SIDE, pairs=(), **rounding):
    weight = torch.empty(SIDE, cols, dtype=dtype)
    packed, _ = quantize_blocks(weight, Scheme.parse(name), scales=scales)
    if tokens:
        dequantize_blocks(packed, dtype=dtype)
    for count in tokens:
        packed_linear(weight[:count], packed, **rounding)
    for count in pairs:
        experts = torch.zeros(count, dtype=torch.int64)
        grouped_linear(weight[:count], packed, experts, num_experts=2, **rounding)
    return packed


def multiply_transposed(packed, dtype):
    x, experts = torch.empty(1, SIDE // 2, dtype=dtype), torch.zeros(1, dtype=torch.int64)
    grouped_linear(x, packed, experts, num_experts=2, transposed=True)


def use_every_kernel():
    decode(encode(torch.empty(SIDE, dtype=torch.bfloat16), E4M3), E4M3)
    x, key = torch.empty(4, SIDE, dtype=torch.bfloat16), Key((1, 2))
    quantize_blocks(x, Scheme.parse("mxfp4"), rounding="stochastic", key=key)
    keyed_dropout(keyed_uniform_(keyed_normal_(x, key), key), 0.5, key)
    philox4x32(x.long()[:, :4], key)
    cast_fp8(x, Scheme.parse("fp8"), transposed=True)
    cast_fp4(x, Scheme.parse("nvfp4"), transposed=True, hadamard=True, key=key)
    moments = x.byte(), x.clone()
    adamw_step_(x, x, *moments, step=1, lr=1.0, betas=(0, 0), eps=0.0, weight_decay=0.0, noise=0)
    multiply_transposed(use("nvfp4", tokens=[1, 128, 2048]), torch.bfloat16)
    use("nvfp4", pairs=[8], activations="nvfp4")
    activations.as_codes(x, InputRounding("fp8"), len(x))
    use("fp8-tensor", torch.float32, "search", tokens=[1])
    use("e2m3:1x7:fp32", torch.float16)


def use_every_named_scheme():
    for name, dtype, cols in itertools.product(NAMES, DTYPES, [SIDE, SIDE + 8]):
        tokens = [1, 16] if dtype == torch.float32 else [1, 16, 32, 48, 128, 256, 2048]
        packed = use(name, dtype, "search", tokens, cols, pairs=[1, 20, 40, 80, 250])
        cublas.transposed(torch.empty(1, SIDE, dtype=dtype), packed)
        multiply_transposed(packed, dtype)
        own = {"fp8-tensor": "fp8"}.get(name, name if name in ACTIVATION_IDS else "int8")
        use(name, dtype, "search", tokens, cols, pairs=[1, 20, 40, 80, 250], activations=own)
        if own != "int8":
            activations.as_codes(torch.empty(1, cols, dtype=dtype), InputRounding(own), 1)
        for key in (None, Key((1, 2))) if "fp4" in name else ():
            x = torch.empty(cols, cols // 8, dtype=dtype)
            cast_fp4(x, Scheme.parse(name), transposed=True, hadamard=True, key=key)
            rows = Scheme.parse(name)
            cast_fp4(x, Scheme(E2M1, (rows.block[1],) * 2, rows.scale), key=key)
        if "fp8" in name:
            cast_fp8(torch.empty(32, cols, dtype=dtype), Scheme.parse(name), transposed=True)


@functools.cache
def compiled(file, config):
    return compiler.build(file, compiler.sources(), compiler.options_for(config))


def check(each, listing, folder):
    kernel, config, report = each.kernel, each.config, "\n".join(listing)
    info = cuobjdump(compiled(kernel.file, config), folder, "-elf", "-res-usage")
    usage = re.search(rf"Function {kernel.name}:\s+REG:\d+ STACK:(\d+) .* LOCAL:(\d+)", info)
    assert usage.groups() == ("0", "0"), f"{kernel.name} spills: {config[2:]}"
    assert re.search(rf"sm={config.arch}a?,", info)
    assert each.shared_bytes <= MOST_SHARED_BYTES

    if kernel in MOSTLY_WRITING:
        assert re.search(r"STG\S*\.128", report)
    elif kernel == launch.ROUTE_PAIRS:
        assert re.search(r"LDG\.\S*64", report)  # one index at a time
    elif config.aligned or kernel in (launch.ENCODE_ODD_BLOCKS, launch.ADAMW_STEP):
        assert re.search(r"LDG(STS)?\.\S*128", report)
    assert ("HMMA.16816.F32" in report) == (kernel in ON_TENSOR_CORES)
    if kernel in (launch.ENCODE_VALUES, launch.CAST_TILES):
        assert ("SATFINITE.E4M3" in report) == (config.arch >= 89)

    info = info.split(f"\n.nv.info.{kernel.name}\n")[1].split("\n\n\n")[0]
    found = re.findall(r"Offset\s*: (0x\w+)\s+Size\s*: (0x\w+)", info)
    fields = [(f"p{i}", kind) for i, kind in enumerate(kernel.parameter_types)]
    packed = type("Parameters", (ctypes.Structure,), {"_fields_": fields})
    expected = [(getattr(packed, name).offset, getattr(packed, name).size) for name, _ in fields]
    if kernel.in_struct:
        expected = [(0, ctypes.sizeof(packed))]
        assert ctypes.sizeof(packed) <= 4096
    assert sorted((int(offset, 16), int(size, 16)) for offset, size in found) == expected


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_kernels_spill_nothing_load_widely_and_take_what_is_passed(
    arch, reroute, tmp_path, pytestconfig
):
    launches = {}

    def record(each, device, *arguments):
        kinds = [ctypes.c_int64 if isinstance(a, int) else ctypes.c_void_p for a in arguments]
        assert tuple(kinds) == each.kernel.parameter_types
        assert launches.setdefault(each[:2], each).shared_bytes == each.shared_bytes

    reroute(launch.Gpu(arch, 132), record)
    use_every_kernel()
    if pytestconfig.getoption("sweep"):
        use_every_named_scheme()
    assert {kernel for kernel, _ in launches} == set(KERNELS)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(compiled, *zip(*{(k.file, config) for k, config in launches}, strict=True)))
    codes = [instructions_of(compiled(k.file, config), k.name) for k, config in launches]
    faults = []
    for each, listing in zip(launches.values(), disassemble(codes, arch, tmp_path), strict=True):
        try:
            check(each, listing, tmp_path)
        except AssertionError as error:
            faults.append(f"{each.kernel.name}: {error!r:.300}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(("tokens", "most"), [(1, 470), (16, 1000), (128, 960)])
def test_the_loop_over_an_nvfp4_weight_stays_short(reroute, tmp_path, tokens, most):
    """docs/cuda.md has these counts, which `pytest -s` prints."""
    launches = []
    reroute(launch.Gpu(90, 132), lambda each, *_: launches.append(each))
    use("nvfp4", tokens=[tokens])
    ((kernel, config, *_),) = [each for each in launches if each.kernel.name.startswith("linear")]
    code = instructions_of(compiled(kernel.file, config), kernel.name)
    (listing,) = disassemble([code], 90, tmp_path)
    jumps = [(re.search(r"BRA.* 0x(\w+)$", line), end) for end, line in enumerate(listing)]
    loops = [listing[int(jump[1], 16) // 16 : end + 1] for jump, end in jumps if jump]
    loop = max((each for each in loops if any("HMMA" in line for line in each)), key=len)
    print(f"{tokens} rows: {len(loop)} instructions for {64 * config.row_tiles} weights")
    assert len(loop) <= most


def test_every_source_compiles_with_the_named_nvrtc(reroute, pytestconfig):
    if not pytestconfig.getoption("nvrtc"):
        pytest.skip("needs --nvrtc, with which `nox -s cuda` runs it on the oldest supported one")
    assert "{}.{}".format(*compiler.version()) == pytestconfig.getoption("nvrtc")
    configs = {}
    reroute(launch.Gpu(90, 132), lambda each, *_: configs.setdefault(each[0].file, each.config))
    use_every_kernel()
    assert set(configs) == {kernel.file for kernel in KERNELS}
    for file, config in configs.items():
        assert compiled(file, config).startswith(b"\x7fELF")


def test_the_launcher_knows_every_kernel_in_the_sources():
    declared = {
        (file, name)
        for file, text in compiler.sources().items()
        for name in re.findall(r"^FEWBITS_\w*KERNEL (\w+)", text, re.MULTILINE)
    }
    assert declared == {(kernel.file, kernel.name) for kernel in KERNELS}


def fp8(kind):
    return f"__nv_cvt_float2_to_fp8x2(two, __NV_SATFINITE, __NV_{kind})"


# Ours, and NVIDIA's. The emulator runs NVIDIA's host code in place of ours, so this ties the two.
CONVERSIONS = [
    ("hardware_codes(two.x, two.y, 4, 3)", fp8("E4M3")),
    ("hardware_codes(two.x, two.y, 5, 2)", fp8("E5M2")),
    ("hardware_codes(two.x, two.y, 2, 3)", "__nv_cvt_float2_to_fp6x2(two, __NV_E2M3, nearest)"),
    ("hardware_codes(two.x, two.y, 3, 2)", "__nv_cvt_float2_to_fp6x2(two, __NV_E3M2, nearest)"),
    ("hardware_nibbles(two.x, two.y)", "__nv_cvt_float2_to_fp4x2(two, __NV_E2M1, nearest)"),
    ("hardware_halves(word)", "bits(__nv_cvt_fp8x2_to_halfraw2(word, __NV_E4M3))"),
    ("round_to_pair(two.x, two.y, DType::kBFloat16)", "bits(__float22bfloat162_rn(two))"),
    ("round_to_pair(two.x, two.y, DType::kFloat16)", "bits(__float22half2_rn(two))"),
    ("bits(half_to_float(word))", "bits(__half2float(__ushort_as_half(word)))"),
]
PROBE = """
#include <cuda_bf16.h>
#include <cuda_fp4.h>
#include <cuda_fp6.h>
#include "config.cuh"
using namespace fewbits;
template <class T> u32 bits(T value) { return reinterpret_cast<const u32&>(value); }
constexpr auto nearest = cudaRoundNearest;
#define PROBE(name, result) \\
  extern "C" __global__ void name(float2 two, u32 word, u32* out) { *out = result; }
"""


def test_each_conversion_compiles_to_the_instruction_of_nvidias_header(tmp_path):
    swapped = "hardware_nibbles(two.y, two.x)"
    results = [*itertools.chain(*CONVERSIONS), swapped]
    text = PROBE + "\n".join(f"PROBE(probe{i}, {result})" for i, result in enumerate(results))
    config = launch.Config(describe_format(E2M1), 120, torch.float32, True)
    headers = toolkit_file("include/cuda_fp4.h").parent
    options = [*compiler.options_for(config), f"-I{headers}"]
    binary = compiler.build("probe.cu", compiler.sources() | {"probe.cu": text}, options)
    listings = cuobjdump(binary, tmp_path, "-sass").split("Function : probe")[1:]
    code = {
        results[int(listing.split()[0])]: re.findall(r"\*/\s+((?:LDC|F2F|HADD2).*?) ;", listing)
        for listing in listings
    }
    for ours, theirs in CONVERSIONS:
        assert any(line.startswith(("F2F", "HADD2")) for line in code[ours])
        assert code[ours] == code[theirs]
    assert code[swapped] != code["hardware_nibbles(two.x, two.y)"]


def test_a_source_that_does_not_compile_is_reported_with_its_line():
    with pytest.raises(RuntimeError, match=r'broken\.cu\(2\): error: identifier "nonsense"'):
        compiler.build("broken.cu", {"broken.cu": "\nnonsense x;"}, compiler.OPTIONS)
