import contextlib
import copy
import weakref

import ml_dtypes
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from models import SCHEMES, TOKENS, TinyLM, packed_bytes, snapshot
from torch import nn

from fewbits.fp_quant import Scheme, quantize, quantize_model
from fewbits.fp_quant._calibration import passes, solver, streams
from fewbits.fp_quant._calibration.grid import Rounder
from fewbits.fp_quant._calibration.inputs import evaluating
from fewbits.fp_quant._calibration.loader import Loader
from fewbits.fp_quant._calibration.progress import Progress
from fewbits.kernels import E2M1, E2M3, E3M2, E4M3, E5M2, backend, decode

ML_DTYPES = {
    E2M1: ml_dtypes.float4_e2m1fn,
    E2M3: ml_dtypes.float6_e2m3fn,
    E3M2: ml_dtypes.float6_e3m2fn,
    E4M3: ml_dtypes.float8_e4m3fn,
    E5M2: ml_dtypes.float8_e5m2,
}
CUSTOM = ["e2m1:1x7:fp32", "e4m7:1x24:e5m2-ieee", "e2m1:3x16:e4m3-nan", "e3m2:allx1:e8m0-nan"]


def nearest(x, fmt):
    rounded = x.clamp(-fmt.max, fmt.max).numpy().astype(ML_DTYPES[fmt])
    return torch.from_numpy(rounded.astype("float32"))


def correlated(tokens, width):
    mixing = torch.randn(width, width) * 0.85 ** torch.arange(width)[:, None]
    return torch.randn(tokens, width) @ mixing


def quantized(model, scheme="nvfp4", **options):
    model = copy.deepcopy(model)
    return model, quantize_model(model, scheme, progress=False, **options)


@torch.no_grad()
def error_ratio(dense, x, scheme="nvfp4", inputs=None):
    """The error of the output with calibration, over that without."""
    calibrated, report = quantized(dense, scheme, calibration=inputs or [x])
    assert not report.uncalibrated
    errors = [(m(x) - dense(x)).double().norm() for m in (calibrated, quantized(dense, scheme)[0])]
    return errors[0] / errors[1]


def hessians_of(model, inputs):
    found, done = {}, Progress()

    def use(names, hessians):
        done.notes |= dict.fromkeys(names)
        for readers, matrix, *_ in hessians:
            found.update(dict.fromkeys(readers, matrix))

    weights = {name: p.detach for name, p in model.named_parameters() if p.ndim >= 2}
    with evaluating(model):
        passes.Passes(model, weights, inputs, Loader()).run(
            use, lambda _: contextlib.nullcontext, done
        )
    return found


def assert_is_gram_matrix(matrix, rows):
    rows = rows.flatten(0, -2).double()
    bound = (len(rows) + 8) * 2.0**-23 * (rows.abs().T @ rows.abs())
    assert ((matrix - rows.T @ rows).abs() <= bound).all()


@pytest.mark.parametrize("fmt", ML_DTYPES, ids=str)
def test_the_solver_rounds_every_bfloat16_and_its_neighbours_as_ml_dtypes_does(fmt):
    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32) << 16
    x = torch.cat([bits - 1, bits, bits + 1]).view(torch.float32)
    x = x[~x.isnan()]
    assert torch.equal(Rounder(fmt, x)(x, torch.empty_like(x)), nearest(x, fmt))


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_it_is_the_papers_algorithm(scheme):
    """Equations 2 and 3 of Frantar et al., in fp64, over more columns than one panel."""
    layer, x = nn.Linear(160, 6), correlated(800, 160)
    start = quantize(layer.weight, scheme).packed
    scales = decode(start.scales, start.scheme.scale) / (start.global_scale or 1)
    scales = scales.repeat_interleave(start.scheme.block[1], 1)
    hessian = x.double().T @ x.double()
    energy = hessian.diag()
    hessian = hessian + (0.01 * energy + 0.81 * energy.median()).diag()
    inverse, weight = hessian.inverse(), layer.weight.detach().double()
    expected = torch.empty(6, 160)
    for k in energy.argsort(descending=True):
        expected[:, k] = nearest(weight[:, k] / scales[:, k], E2M1) * scales[:, k]
        weight -= torch.outer(weight[:, k] - expected[:, k], inverse[k] / inverse[k, k])
        inverse -= torch.outer(inverse[:, k], inverse[k] / inverse[k, k])
    quantize_model(layer, scheme, scales="absmax", calibration=x.split(300))
    assert torch.equal(layer.weight.dequantize(), expected)
    assert torch.equal(layer.weight.packed.scales, start.scales)


@pytest.mark.parametrize("scheme", SCHEMES + CUSTOM)
def test_every_scheme_halves_the_error_on_other_rows_and_keeps_its_format(scheme, device):
    dense, x = nn.Linear(150, 131).to(device), correlated(2000, 150).to(device)
    assert error_ratio(dense, x[1500:], scheme, [x[:1500]]) < 0.5
    weight = quantized(dense, scheme, calibration=[x[:9]])[0].weight
    weight.packed.validate()
    assert weight.scheme == Scheme.parse(scheme)


def test_the_reference_back_end_gives_the_same_bytes():
    dense, x = nn.Linear(40, 8), correlated(90, 40)
    with backend("reference"):
        expected = quantized(dense, calibration=[x])[0]
    assert packed_bytes(quantized(dense, calibration=[x])[0].weight) == packed_bytes(
        expected.weight
    )


@settings(max_examples=60)
@given(
    scheme=st.sampled_from(SCHEMES + CUSTOM),
    shape=st.tuples(st.integers(1, 9), st.integers(1, 70), st.integers(1, 80)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    inputs=st.sampled_from(["plain", "rank one", "dead channels", "one massive channel"]),
    seed=st.integers(0, 1 << 16),
)
def test_any_hessian_gives_weights_near_the_originals_and_zero_rows_stay(
    scheme, shape, dtype, inputs, seed
):
    torch.manual_seed(seed)
    rows, cols, tokens = shape
    layer, x = nn.Linear(cols, rows + 1, dtype=dtype), torch.randn(tokens, cols)
    layer.weight.data[0] = 0
    if inputs == "rank one":
        x = x[:, :1].expand(-1, cols)
    x = x * (torch.arange(cols) % 3 == 0) if inputs == "dead channels" else x.clone()
    x[:, 0] *= 1e4 if inputs == "one massive channel" else 1
    model, report = quantized(layer, scheme, calibration=[x.to(dtype)])
    assert not report.uncalibrated
    assert not model.weight[0].any()
    assert model.weight.isfinite().all()
    if inputs != "one massive channel":  # whose error the others rightly move far to cancel
        assert report.layers[0].error < 0.35


def test_dead_channels_are_plainly_rounded_and_not_zeroed():
    layer, x = nn.Linear(64, 8), correlated(200, 64)
    x[:, ::2] = 0
    model, _ = quantized(layer, scales="absmax", calibration=[x])
    assert torch.equal(model.weight[:, ::2], quantize(layer.weight, "nvfp4")[:, ::2])


def test_a_hessian_that_rounding_made_indefinite_is_damped_more():
    hessian = torch.tensor([[1, 1.1], [1.1, 1]])
    upper, pivots = solver._factors(hessian, 0, torch.arange(2))
    torch.testing.assert_close(upper * pivots @ upper.T, hessian + 1.04 * torch.eye(2))


def test_a_singular_hessian_still_helps():
    x = torch.randn(300, 2) @ torch.randn(2, 64)
    assert error_ratio(nn.Linear(64, 32), x) < 0.3


@pytest.mark.parametrize(("weight", "inputs"), [(2.0**80, 2.0**-40), (2.0**-80, 2.0**40)])
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_magnitudes_do_not_matter(scheme, weight, inputs):
    layer, x = nn.Linear(64, 8), correlated(200, 64)
    expected = quantized(layer, scheme, calibration=[x])[0].weight * weight
    layer.weight.data *= weight
    assert torch.equal(quantized(layer, scheme, calibration=[x * inputs])[0].weight, expected)


def test_a_result_that_would_overflow_float16_is_not_kept():
    layer = nn.Linear(64, 64, dtype=torch.float16)
    layer.weight.data = (torch.rand(64, 64) * 5e3 + 6e4).half()
    model, report = quantized(layer, "mxfp4", calibration=[correlated(200, 64).half() / 1e3])
    assert report.uncalibrated == {"weight": "would overflow its dtype"}
    assert packed_bytes(model.weight) == packed_bytes(quantized(layer, "mxfp4")[0].weight)


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring = wiring
        self.layers = nn.ModuleList(nn.Linear(100, 100) for _ in range(4))
        self.last = nn.Linear(100, 3)

    def forward(self, x):
        return self.last(self.wiring(x, *self.layers))


WIRINGS = {
    "chain": lambda x, a, b, c, d: d(c(b(a(x)))),
    "backwards": lambda x, a, b, c, d: a(b(c(d(x)))),
    "skip": lambda x, a, b, c, d: d(c(b(early := a(x))) + early),
    "hidden skip": lambda x, a, b, c, d: d(c(b(early := a(x))) + early.nan_to_num()),
    "skip in later inputs": lambda x, a, b, c, d: d(c(b(y := a(x))) + (y if len(x) < 70 else 0)),
    "in place": lambda x, a, b, c, d: d(c(b(a(x.mul_(2)).mul_(2)).add_(1))),
    "side by side": lambda x, a, b, c, d: a(x) + b(x) + d(c(x)),
    "repeated": lambda x, a, b, c, d: d(c(b(b(a(x))))),
    "routed": lambda x, a, b, c, d: d((b if len(x) < 70 else c)(a(x))),
}


@pytest.mark.parametrize("wiring", WIRINGS)
@pytest.mark.parametrize("budget", [1, passes.PASS_BYTES])
def test_hessians_are_those_of_the_whole_model_however_it_is_wired(wiring, budget, monkeypatch):
    monkeypatch.setattr(passes, "PASS_BYTES", budget)
    model, inputs, seen = Wired(WIRINGS[wiring]), torch.randn(120, 100).split(70), {}
    found = hessians_of(model, list(inputs))
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            rows = seen[f"{name}.weight"] = []
            module.register_forward_pre_hook(lambda _, args, rows=rows: rows.append(args[0] + 0))
    for x in inputs:
        model(x.clone())
    for name, rows in seen.items():
        assert_is_gram_matrix(found[name, 0], torch.cat(rows))


def test_a_weight_that_two_blocks_share_sums_both_inputs():
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), torch.randn(20, 8)
    model[2].weight = model[0].weight
    assert_is_gram_matrix(hessians_of(model, [x])["0.weight", 0], torch.cat([x, model[:2](x)]))


class Stack(nn.Module):
    def __init__(self, matmul):
        super().__init__()
        self.experts, self.matmul = nn.Parameter(torch.randn(3, 8, 8)), matmul

    def forward(self, x):
        return self.matmul(x, self.experts)


MATMULS = {
    "loop": lambda x, w: [F.linear(x[i], w[i]) for i in (2, 0, 1)],
    "bmm": lambda x, w: x @ w.mT,
    "from the left": lambda x, w: w @ x.mT,
    "vectors": lambda x, w: [w[i] @ row for i in range(3) for row in x[i]],
    "einsum": lambda x, w: torch.einsum("eti,eoi->eto", x, w),
    "cast": lambda x, w: x.double() @ w.double().mT,
    "gathered": lambda x, w: w[torch.arange(15) // 5] @ x.view(15, 8, 1),
}


@pytest.mark.parametrize("matmul", MATMULS)
def test_each_expert_gets_the_hessian_of_its_own_rows(matmul):
    x = torch.randn(3, 5, 8)
    found = hessians_of(Stack(MATMULS[matmul]), [x])
    for expert in range(3):
        assert_is_gram_matrix(found["experts", expert], x[expert])


def test_a_matmul_over_a_weights_outputs_is_not_taken_for_its_inputs():
    assert not hessians_of(Stack(torch.matmul), [torch.randn(3, 5, 8)])


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8-block", "fp8-tensor", CUSTOM[2]])
def test_an_idle_expert_keeps_its_plain_rounding_beside_calibrated_ones(scheme):
    dense, x = Stack(lambda x, w: x @ w[1].T), torch.randn(99, 2) @ torch.randn(2, 8)
    (model, report), (plain, _) = (
        quantized(dense, scheme, calibration=[x]),
        quantized(dense, scheme),
    )
    assert report.uncalibrated == {"experts": "expert 0 saw no token; expert 2 saw no token"}
    assert "not calibrated: experts: expert 0" in str(report)
    assert torch.equal(model.experts[::2], plain.experts[::2])
    assert (model(x) - dense(x)).norm() < 0.8 * (plain(x) - dense(x)).norm()


@pytest.mark.parametrize("tokens", [1, 4, 16, 64])
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8"])
@torch.no_grad()
def test_an_expert_that_saw_few_tokens_is_no_worse_than_rounded_on_others(scheme, tokens):
    dense, x = Stack(lambda x, w: x @ w[1].T), correlated(600, 128) + torch.randn(600, 128)
    dense.experts = nn.Parameter(torch.randn(2, 96, 128))
    model, report = quantized(dense, scheme, calibration=[x[:tokens]])
    errors = [(m(x[64:]) - dense(x[64:])).norm() for m in (model, quantized(dense, scheme)[0])]
    assert errors[0] <= errors[1]
    is_left = "expert 1 saw too few tokens" in report.uncalibrated["experts"]
    assert is_left == (tokens < 64 and scheme == "fp8")


def test_weights_without_usable_inputs_are_reported():
    model = Wired(lambda x, a, b, c, d: b(0 * a(x)))
    assert quantized(model, calibration=[torch.randn(5, 100)])[1].uncalibrated == {
        "layers.1.weight": "saw only zeros",
        "layers.2.weight": "saw no token",
        "layers.3.weight": "saw no token",
    }


def test_torchs_own_transformer_is_calibrated_in_spite_of_its_fast_path():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    assert error_ratio(model, correlated(400, 32).view(8, 50, 32)) < 0.8
    assert torch.backends.mha.get_fastpath_enabled()


def test_memory_holds_one_blocks_hessians_and_outputs_whatever_the_depth(monkeypatch):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(8)))
    outputs, sums, peaks = [], [], []

    class Counted(passes.Hessians):
        def __init__(self):
            super().__init__()
            sums.append(weakref.ref(self))
            peaks.append([sum(ref() is not None for ref in refs) for refs in (sums, outputs)])

    def forward(self, x):
        outputs.append(weakref.ref(out := F.linear(x, self.weight)))
        return out

    monkeypatch.setattr(streams, "Hessians", Counted)
    monkeypatch.setattr(nn.Linear, "forward", forward)
    quantize_model(model, "nvfp4", calibration=torch.randn(3, 20, 16).unbind())
    # Each input's output in both streams, and the first input's output of the block in hand.
    assert peaks == [[1, 1]] + [[1, 7]] * 7


def test_modes_do_not_change_the_result_and_are_left_as_they_were(grad_mode):
    with torch.inference_mode(False):
        dense = nn.Sequential(nn.Linear(32, 32), nn.Dropout(), nn.BatchNorm1d(32), nn.Linear(32, 8))
        x = correlated(99, 32)
        expected, _ = quantized(copy.deepcopy(dense).eval(), calibration=[x])
    dense[0].eval()
    with torch.autocast("cpu"):
        quantize_model(dense, "nvfp4", calibration=iter([{"input": x.clone()}]))
    assert packed_bytes(dense[3].weight) == packed_bytes(expected[3].weight)
    assert [module.training for module in dense] == [False, True, True, True]
    assert not dense[2].running_mean.any()
    assert not dense[3].weight.packed.codes.is_inference()


def test_a_partly_quantized_model_is_calibrated_further():
    model, x = Wired(WIRINGS["chain"]), correlated(400, 100)
    quantize_model(model, {"layers.0": "fp8"})
    assert error_ratio(model, x) < 0.6


@pytest.mark.parametrize(
    ("calibration", "kind", "message"),
    [
        (TOKENS, TypeError, r"not Tensor. For one batch pass \[batch\]"),
        ({"tokens": TOKENS}, TypeError, r"not dict. For one batch"),
        (3, TypeError, "iterable of model inputs, not int"),
        (["some text"], TypeError, "input 0 must be a tensor .* Tokenize"),
        ([TOKENS, (TOKENS, TOKENS)], TypeError, "input 1 must be a tensor .* not tuple"),
        ([], ValueError, "holds no inputs"),
        ([TOKENS, TOKENS + 99], ValueError, r"input 1 \(shape \(2, 3\)\) with IndexError"),
        ([{"ids": TOKENS}], ValueError, r"input 0 \(keys \['ids'\]\) with TypeError"),
        ([TOKENS, TOKENS * 0 + 10], ValueError, "inputs of 'layers.0.weight' hold NaN"),
    ],
)
def test_bad_calibration_is_named_and_the_model_is_untouched(calibration, kind, message):
    model = TinyLM()
    model.embed.weight.data[10] = torch.inf
    before = snapshot(model)
    with pytest.raises(kind, match=message):
        quantize_model(model, "nvfp4", calibration=calibration)
    assert snapshot(model) == before
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


def test_an_interrupt_in_the_last_block_leaves_the_model_untouched():
    model, calls = Wired(WIRINGS["chain"]), []

    def own_forward(x):
        calls.append(x)
        if len(calls) > 1:
            raise KeyboardInterrupt
        return x

    model.layers[3].forward, before = own_forward, snapshot(model)
    with pytest.raises(KeyboardInterrupt):
        quantize_model(model, "nvfp4", calibration=[torch.randn(5, 100)])
    assert snapshot(model) == before
    assert [vars(layer).get("forward") for layer in model.layers] == [None] * 3 + [own_forward]


@pytest.mark.parametrize("activations", [None, "fp8", "nvfp4"])
def test_nvfp4_activations_get_a_scale_from_the_largest_input(activations):
    class Model(nn.ModuleDict):
        def forward(self, x):
            return self.expert_0(x) + self.expert_1(x / 4)

    model = Model({name: nn.Linear(32, 8) for name in ("expert_0", "expert_1", "expert_2", "idle")})
    inputs = [torch.randn(40, 32), torch.randn(3, 32)]
    inputs[1][2, 5] = -21.0
    quantize_model(model, "nvfp4", activations=activations, calibration=inputs, progress=False)
    scales = [layer.weight.input_scale for layer in model.values()]
    assert scales == ([128, 512, 128, None] if activations == "nvfp4" else [None] * 4)
