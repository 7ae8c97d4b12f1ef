"""Each route of the matmul, on the emulator and on GPUs, with thresholds lowered to fit."""

import itertools

import pytest
import torch
from samples import NAMED, SCHEMES, assert_same_bits, assert_within_bound, weights

from fewbits.kernels import (
    Scheme,
    _internals,
    backend,
    dequantize_blocks,
    grouped_linear,
    packed_linear,
    quantize_blocks,
    round_activations,
)
from fewbits.kernels._backends import dispatch
from fewbits.kernels._backends.cuda import cublas, driver, launch, scaled, tiles
from fewbits.kernels._backends.cuda.tuning import Tuning

pytestmark = pytest.mark.cuda

BF16, FP16 = torch.bfloat16, torch.float16
STATIC = {"fp8": torch.tensor(0.03), "nvfp4": torch.tensor(170.0)}
needs_fp32_sums = pytest.mark.skipif(not cublas._HAS_FP32_OUTPUT, reason="needs torch 2.8")


def pack(rows, cols, scheme):
    scheme = Scheme.parse(scheme) if isinstance(scheme, str) else scheme
    with backend("reference"):
        packed, _ = quantize_blocks(weights(rows, cols, seed=1), scheme)
        return packed, dequantize_blocks(packed)


def options_of(rounding):
    name, is_static, _ = (rounding or "").partition(" static")
    return {"activations": name or None, "input_scale": STATIC[name] if is_static else None}


def rounded(x, activations=None, input_scale=None):
    with backend("reference"):
        return round_activations(x, activations, input_scale=input_scale) if activations else x


@pytest.fixture
def tuned(path, monkeypatch):
    """Changes the GPU's multiprocessors and thresholds, and returns a list of the launches."""
    gpu, run, launches = driver.gpu_of(None), driver.run, []
    monkeypatch.setattr(
        driver, "run", lambda each, *rest: (launches.append(each), run(each, *rest))
    )

    def tune(multiprocessors=gpu.multiprocessors, arch=gpu.arch, **thresholds):
        changed = type(gpu)(arch, multiprocessors, gpu.tuning._replace(**thresholds))
        monkeypatch.setattr(driver, "gpu_of", lambda _: changed)
        return launches

    return tune


def names(launches):
    return [each.kernel.name for each in launches]


@pytest.mark.parametrize("dtype", [torch.float32, BF16, FP16], ids=str)
@pytest.mark.parametrize(
    "rounding",
    ["int8", "fp8", "fp8-block", "mxfp8", "nvfp4", "mxfp4", "fp8 static", "nvfp4 static"],
)
def test_an_input_is_rounded_to_the_references_bits(path, rounding, dtype):
    info, options = torch.finfo(dtype), options_of(rounding)
    for cols in 279, 4128:
        x = weights(8, cols) * torch.logspace(-5, 1, cols)
        x[0], x[1], x[2] = 0, (weights(cols) * 4).round() / 4, x[2] * info.smallest_normal
        x[3, 5], x[4, -1], x[5, 0], x[6] = info.max, torch.nan, -torch.inf, x[6] * info.max / 1e4
        assert_same_bits(round_activations(x.to(dtype), **options), rounded(x.to(dtype), **options))


ROUNDED = [
    ("nvfp4", "nvfp4", BF16),
    ("nvfp4", "fp8 static", FP16),
    ("nvfp4", "fp8-block", BF16),
    ("mxfp4", "mxfp4", FP16),
    ("mxfp8", "mxfp8", BF16),
    ("fp8", "fp8", BF16),
    ("fp8-tensor", "nvfp4 static", FP16),
    ("fp8-block", "fp8-block", BF16),
    ("fp8-block", "mxfp4", FP16),
]


@pytest.mark.parametrize(("scheme", "rounding", "dtype"), ROUNDED, ids=str)
def test_rounded_inputs_reach_tensor_cores_exactly(tuned, scheme, rounding, dtype):
    launches, options = tuned(few_tokens=8), options_of(rounding)
    for tokens, rows, cols in (5, 19, 1056), (10, 19, 277):
        (packed, weight), bias = pack(rows, cols, scheme), weights(rows)
        x = weights(tokens, cols, dtype=dtype) * (torch.arange(cols) % 9 == 0)
        x[1, -1], x[2] = torch.inf, 0
        out = packed_linear(x, packed, bias, **options)
        assert out[1].isnan().all()
        out[1], x[1] = bias, 0
        assert_within_bound(out, rounded(x, **options)[:, ::9], weight[:, ::9], bias, dtype)
    assert names(launches) == ["round_rows", "linear_few", "round_rows", "linear_many"]


@pytest.mark.parametrize(
    ("scheme", "rounding", "dtype", "tokens", "cols"),
    [
        ("nvfp4", None, BF16, 35, 896),
        ("nvfp4", "nvfp4", FP16, 35, 790),
        ("mxfp6", None, FP16, 35, 896),
        ("fp8", "fp8", BF16, 35, 800),
        ("fp8-block", "fp8-block", BF16, 70, 800),
        ("fp8-block", "fp8-block", BF16, 150, 800),
    ],
    ids=str,
)
def test_split_columns_are_each_added_once(tuned, scheme, rounding, dtype, tokens, cols):
    launches, options = tuned(multiprocessors=3, wide_tokens=256), options_of(rounding)
    (packed, weight), bias = pack(21, cols, scheme), weights(21, dtype=dtype)
    x = weights(tokens, cols, dtype=dtype) * (torch.arange(cols) % 9 == 0)
    out = packed_linear(x, packed, bias, **options)
    assert_within_bound(out, rounded(x, **options)[:, ::9], weight[:, ::9], bias, dtype)
    assert names(launches)[-2:] == ["linear_many", "finish_sums"]
    assert launches[-2].grid == 3


@pytest.mark.parametrize("scheme", NAMED, ids=str)
def test_up_to_256_rows_share_one_tile_and_so_one_read_of_the_weight(scheme):
    gpu, spec = launch.Gpu(90, 132), scheme._spec
    for dtype, aligned, tokens in itertools.product((BF16, FP16), (True, False), range(1, 257)):
        operands = tiles.exact_operands(spec, dtype, 4096, None)
        problem = tiles.Problem(spec, operands, dtype, dtype, None, aligned, tokens, 4096, 4096)
        assert tiles.plan_for(gpu, problem).tiles == 1
    assert tiles.plan_for(gpu._replace(tuning=Tuning(tile_tokens=128)), problem).tiles > 1


@needs_fp32_sums
@pytest.mark.parametrize(
    ("scheme", "rounding", "dtype", "shape"),
    [
        ("nvfp4", None, BF16, (64, 96)),
        ("nvfp4", "nvfp4", FP16, (45, 70)),
        ("mxfp4", None, BF16, (45, 70)),
        ("fp8", None, FP16, (64, 96)),
        ("fp8-tensor", "fp8", BF16, (45, 70)),
        ("e2m1:7xall:e4m3-nan", None, BF16, (45, 70)),
    ],
    ids=str,
)
def test_cublas_gets_exact_pieces_that_fit_the_workspace(
    tuned, monkeypatch, scheme, rounding, dtype, shape
):
    launches, options, sizes = tuned(fused_tokens=9, wide_tokens=99), options_of(rounding), []
    fp32_sums = cublas.fp32_sums

    def measured(a, b):
        sizes.append(max(b.nbytes, 4 * len(a) * b.shape[1]))
        return fp32_sums(a, b)

    monkeypatch.setattr(cublas, "fp32_sums", measured)
    monkeypatch.setattr(cublas, "WORKSPACE_BYTES", 6144)
    (packed, weight), bias = pack(*shape, scheme), weights(shape[0])
    x = weights(70, shape[1], dtype=dtype)
    out = packed_linear(x, packed, bias, **options)
    assert_within_bound(out, rounded(x, **options), weight, bias, dtype)
    assert [names(launches).count(name) for name in ("dequantize_matrix", "finish_sums")] == [2, 4]
    assert max(sizes) <= 6144


@needs_fp32_sums
@pytest.mark.parametrize("scheme", [*NAMED[:2], NAMED[5], NAMED[7], SCHEMES[-1]], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_the_input_gradient_runs_on_tensor_cores_with_nothing_rounded(
    path, monkeypatch, scheme, dtype
):
    operands, fp32_sums = set(), cublas.fp32_sums
    monkeypatch.setattr(cublas, "fp32_sums", lambda a, b: operands.add(a.dtype) or fp32_sums(a, b))
    monkeypatch.setattr(cublas, "WORKSPACE_BYTES", 4096)
    (packed, weight), x = pack(40, 70, scheme), weights(5, 40, dtype=dtype)
    x[0] = torch.arange(40) == 33
    x[0] *= 1 + torch.finfo(dtype).eps
    # Through the op, the result would be rounded to 16 bits, and that would hide a lost plane.
    sums = dispatch.backend_for(x).transposed_matmul(x, packed)
    assert_within_bound(sums, x.float(), weight.T)
    assert_within_bound(sums[:1], x[:1, 33:34].float(), weight.T[:, 33:34])
    assert operands == {dtype if str(scheme) == "nvfp4" else BF16}


@pytest.mark.parametrize(
    ("scheme", "rounding", "dtype", "pairs", "kernel"),
    [
        ("nvfp4", None, BF16, (2, 2), "linear_few"),
        ("nvfp4", "nvfp4 static", BF16, (21, 2), "linear_few"),
        ("nvfp4", "fp8", FP16, (45, 3), "linear_many"),
        ("fp8-block", "fp8-block", BF16, (45, 3), "linear_many"),
        ("fp8-block", "fp8-block", BF16, (7, 2), "linear_few"),
        ("mxfp4", "int8", BF16, (7, 2), "linear_fp32"),
    ],
    ids=str,
)
def test_experts_take_one_launch_however_unevenly_they_are_chosen(
    tuned, scheme, rounding, dtype, pairs, kernel
):
    launches, options, count, rows, cols = tuned(), options_of(rounding), 5, 35, 160
    packed, weight = pack(count * rows, cols, scheme)
    weight, sizes = weight.view(count, rows, cols), 2.0 ** torch.arange(count)
    if packed.global_scale is not None:
        packed = packed._replace(global_scale=packed.global_scale * sizes)
        weight = weight / sizes[:, None, None]
    if options["input_scale"] is not None:
        options["input_scale"] = options["input_scale"] * 0.7 ** torch.arange(count)
    # Expert 3 gets several tiles, expert 1 gets nothing, and 5 stands for none.
    experts = torch.tensor([3, 4, 5, 0, 3, 3, 3, 2, *[3] * 11] * 8)[: pairs[0] * pairs[1]].view(
        pairs
    )
    x, bias = weights(pairs[0], cols, dtype=dtype), weights(count, rows)
    out = grouped_linear(x, packed, experts, bias, num_experts=count, **options)
    assert names(launches) == ["round_rows"] * bool(rounding) + ["route_pairs", kernel]
    assert not out[experts == count].any()
    for index in range(count):
        scale = None if options["input_scale"] is None else options["input_scale"][index]
        own = rounded(x[(experts == index).nonzero()[:, 0]], options["activations"], scale)
        assert_within_bound(out[experts == index], own, weight[index], bias[index], dtype)


@pytest.mark.parametrize(
    ("scheme", "dtype", "runs", "shape", "pairs"),
    [
        ("nvfp4", BF16, 3, (96, 64), 100),
        ("nvfp4", torch.float32, 6, (70, 40), 12),
        ("nvfp4", FP16, 2, (32, 544), 5),
        ("mxfp6", FP16, 0, (41, 75), 12),
        ("fp8-block", torch.float32, 0, (96, 160), 50),
        ("e2m3:1x7:fp32", BF16, 0, (9, 30), 12),
    ],
    ids=str,
)
def test_the_input_gradient_of_experts_is_one_launch_with_nothing_rounded(
    tuned, scheme, dtype, runs, shape, pairs
):
    launches, count, (rows, cols) = tuned(), 3, shape
    packed, _ = pack(count * rows, cols, scheme)
    if runs:
        packed = packed._replace(global_scale=packed.global_scale * 1.3 ** torch.arange(runs))
    with backend("reference"):
        weight = dequantize_blocks(packed).view(count, rows, cols)
    experts, bias = torch.tensor([2, 3, 0, *[2] * 7] * 10)[:pairs], weights(count, cols)
    x = weights(pairs, rows, dtype=dtype)
    x[0] *= torch.arange(rows) == 7  # with a single term, the bound would show a lost plane
    out = grouped_linear(x, packed, experts, bias, num_experts=count, transposed=True)
    assert names(launches) == ["route_pairs", "linear_transposed"]
    assert not out[experts == count].any()
    assert_within_bound(out[:1], x[:1, 7:8], weight[2, 7:8].T, bias[2])
    for index in 0, 2:
        chosen = experts == index
        assert_within_bound(out[chosen], x[chosen], weight[index].T, bias[index])


def test_more_experts_and_more_pairs_than_threads(path):
    count, (packed, weight) = 260, pack(260, 32, "mxfp4")
    x, experts = weights(300, 32), 259 - torch.arange(300) % 3 * 129
    experts[::2] = count  # which takes no thread block
    out = grouped_linear(x, packed, experts, num_experts=count)
    expected = (x * torch.cat([weight, weight[:1] * 0])[experts]).sum(1, keepdim=True)
    torch.testing.assert_close(out, expected, rtol=1e-5, atol=1e-4)


class TestNarrowTensorCores:
    @pytest.fixture(autouse=True)
    def _no_trial_has_run(self, monkeypatch):
        monkeypatch.setattr(scaled, "_passed", {})
        monkeypatch.setattr(scaled, "_awaited", {})

    @pytest.fixture
    def on_a_gpu_with(self, tuned, request):
        """The emulator pretends to have the format's tensor cores."""

        def choose(name):
            architectures, arch = scaled._FORMATS[name].architectures, driver.gpu_of(None).arch
            _, target = request.node.callspec.params["path"]
            if not hasattr(torch.nn.functional, "scaled_mm"):
                pytest.skip("needs torch 2.10")
            if target == "sm_120" and arch not in architectures:
                arch = architectures[0]
            if arch not in architectures:
                pytest.skip(f"sm_{arch} has no tensor cores for {name}")
            return tuned(arch=arch, wide_tokens=9)

        return choose

    def multiply(self, scheme, rounding, has_bias=True, tokens=131):
        """Checks the result with the trial's bound, on 16 terms of either sign."""
        (packed, weight), options = pack(256, 512, scheme), options_of(rounding)
        bias = weights(256, dtype=BF16) * has_bias
        kept = (torch.arange(512) + torch.arange(tokens)[:, None]) % 32 == 0
        x = weights(tokens, 512, dtype=BF16) * kept
        x[1, 0] = torch.nan
        out = packed_linear(x, packed, bias if has_bias else None, **options)
        assert out[1].isnan().all()
        out[1], x[1] = bias, 0
        x = rounded(x, **options)
        assert (
            (out - x @ weight.T - bias).abs() <= 2**-6 * (x.abs() @ weight.abs().T + bias.abs())
        ).all()
        return out

    @pytest.mark.parametrize(
        ("scheme", "rounding"),
        [(name, name) for name in scaled._FORMATS] + [("fp8-tensor", "fp8 static")],
    )
    def test_codes_and_scales_are_laid_out_as_torch_takes_them(
        self, on_a_gpu_with, monkeypatch, scheme, rounding
    ):
        launches = on_a_gpu_with(rounding.split()[0])
        monkeypatch.setattr(cublas, "WORKSPACE_BYTES", 4 * 128 * 128)
        has_bias = scheme not in ("mxfp4", "fp8-tensor")
        self.multiply(scheme, rounding, has_bias, tokens=10)  # whose trial is done by the next call
        launches.clear()
        self.multiply(scheme, rounding, has_bias)
        assert list(scaled._passed.values()) == [True]
        assert {"round_rows"} <= set(names(launches)) <= {"round_rows", "finish_sums"}

    @pytest.mark.parametrize("fault", ["refuses", "wrong product"])
    def test_after_a_failed_trial_the_exact_route_serves_and_says_so_once(
        self, on_a_gpu_with, monkeypatch, fault
    ):
        launches, scaled_mm = on_a_gpu_with("fp8"), _internals.scaled_mm

        def faulty(a, b, left, right, **options):
            if fault == "refuses":
                raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
            return scaled_mm(a, b, left, right.roll(1), **options)

        monkeypatch.setattr(_internals, "scaled_mm", faulty)
        with pytest.warns(UserWarning, match=f"16-bit tensor cores.*{fault}") as caught:
            results = [self.multiply("fp8", "fp8", tokens=10) for _ in range(3)]
        assert (len(caught), names(launches).count("linear_few")) == (1, 3)
        assert_same_bits(results[0], results[2])

    def test_a_result_does_not_depend_on_whether_the_verdict_has_arrived(
        self, on_a_gpu_with, monkeypatch
    ):
        launches, scaled_mm = on_a_gpu_with("fp8"), _internals.scaled_mm

        def slightly_off(*arguments, out, **options):
            return scaled_mm(*arguments, out=out, **options).mul_(1 + 2**-8 + 2**-10)

        monkeypatch.setattr(_internals, "scaled_mm", slightly_off)
        with monkeypatch.context() as delayed:
            delayed.setattr(scaled, "_arrived", lambda _: scaled._NOT_YET)
            early = [self.multiply("fp8", "fp8", tokens=10) for _ in range(2)]
        late = self.multiply("fp8", "fp8", tokens=10)
        assert names(launches).count("linear_few") == 2
        for each in early:
            assert_same_bits(each, late)
