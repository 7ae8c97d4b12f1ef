import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import DTYPES, NAMED, assert_same_bits, assert_within_bound, weights

from fewbits.kernels import (
    E5M2,
    E8M0,
    BoundLinear,
    Scheme,
    dequantize_blocks,
    packed_linear,
    quantize_blocks,
    round_activations,
)
from fewbits.kernels._activations import INT8_BLOCK

FORMATS = ["int8", "fp8", "fp8-block", "mxfp8", "nvfp4", "mxfp4"]
ROUNDINGS = [{"activations": name} for name in FORMATS] + [
    {"activations": "fp8", "input_scale": torch.tensor(0.03)},
    {"activations": "nvfp4", "input_scale": torch.tensor(170.0)},
]
each_rounding = pytest.mark.parametrize(
    "options", ROUNDINGS, ids=[*FORMATS, "fp8-static", "nvfp4-static"]
)


def pack(rows, cols, scheme=NAMED[0]):
    return quantize_blocks(weights(rows, cols, seed=1), scheme)[0]


def hard_rows():
    """Blocks of very different sizes, values that are ties, and a row of zeros."""
    x = weights(24, 256) * torch.logspace(-7, 1, 16).repeat_interleave(16)
    x[8:16], x[16:] = weights(8, 256, dtype=torch.bfloat16), (weights(8, 256) * 4).round() / 4
    x[0] = 0
    return x


@pytest.mark.parametrize(
    ("options", "preset"),
    list(
        zip(
            ROUNDINGS[1:],
            ["FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "NVFP4", "MXFP4", "FP8", "NVFP4"],
            strict=True,
        )
    ),
)
def test_values_are_those_of_compressed_tensors(options, preset):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    arguments = quantization.preset_name_to_scheme(preset, ["Linear"]).input_activations
    layer, x = torch.nn.Module(), hard_rows()
    layer.quantization_status = quantization.QuantizationStatus.FROZEN
    for row, ours in zip(x, round_activations(x, **options), strict=True):
        own = torch.tensor(448.0 * 6) / row.abs().max() if row.any() else torch.tensor(1.0)
        name = {"NVFP4": "input_global_scale", "FP8": "input_scale"}.get(preset, "unused")
        setattr(layer, name, options.get("input_scale", own).view(1))
        with torch.compiler.set_stance("force_eager"):
            theirs = forward_quantize(layer, row.view(1, 1, -1), "input", arguments)
        assert torch.equal(ours, theirs.view(-1))


def test_int8_is_torchs_symmetric_quantization_of_each_block():
    x = weights(5, 2 * INT8_BLOCK + 7)
    x[0, :4] = torch.tensor([127.0, 0.5, 1.5, -2.5])
    rounded = round_activations(x, "int8")
    assert rounded[0, :4].tolist() == [127, 0, 2, -2]
    for block, ours in zip(x.split(INT8_BLOCK, 1), rounded.split(INT8_BLOCK, 1), strict=True):
        scale, zero = block.abs().amax(1) / torch.tensor(127.0), torch.zeros(5, dtype=torch.int32)
        theirs = torch.fake_quantize_per_channel_affine(block, scale, zero, 0, -127, 127)
        assert torch.equal(ours, theirs)


@settings(max_examples=25)
@given(
    scheme=st.sampled_from(NAMED),
    options=st.sampled_from(ROUNDINGS),
    shape=st.tuples(st.integers(1, 9), st.integers(1, 20), st.integers(1, 200)),
    dtype=st.sampled_from(DTYPES),
    transposed=st.booleans(),
)
def test_the_result_is_the_exact_matmul_of_the_rounded_input(
    path, scheme, options, shape, dtype, transposed
):
    batch, outer, inner = shape
    packed = pack(inner, outer, scheme) if transposed else pack(outer, inner, scheme)
    weight = dequantize_blocks(packed).T if transposed else dequantize_blocks(packed)
    x, bias = weights(batch, inner, dtype=dtype), weights(outer)
    out = packed_linear(x, packed, bias, transposed=transposed, **options)
    assert_within_bound(out, round_activations(x, **options), weight, bias, dtype=dtype)


@pytest.mark.native
@pytest.mark.int8
@each_rounding
@pytest.mark.parametrize("scheme", [NAMED[1], NAMED[4], Scheme(E5M2, 32, E8M0)], ids=str)
def test_a_matmul_rounds_its_input_to_the_references_bits(path, options, scheme):
    x = torch.cat([hard_rows(), weights(24, 23)], 1)
    x[1], x[2, 5] = x[1] * 1e-24, 1e30
    identity = quantize_blocks(torch.eye(x.shape[1]), scheme)[0]
    for rows in x.split([1, 1, 1, 4, 17]):
        out = packed_linear(rows, identity, **options)
        assert torch.equal(out, round_activations(rows, **options))


@each_rounding
def test_a_rows_scale_comes_from_all_of_its_chunks(path, options):
    x, used = torch.zeros(5, 4300), [0, 1500, 4299]
    x[:, used] = weights(5, 3) * torch.tensor([0.1, 1, 10])
    packed = pack(3, 4300, NAMED[5])
    for rows in x[:1], x:
        rounded, weight = round_activations(rows, **options), dequantize_blocks(packed)
        assert_within_bound(
            packed_linear(rows, packed, **options), rounded[:, used], weight[:, used]
        )


def test_a_bound_linear_follows_its_input_scale(library):
    packed, x, out, scale = pack(7, 64), weights(1, 64), torch.empty(1, 7), torch.tensor(0.03)
    bound = BoundLinear(packed, activations="fp8", input_scale=scale)
    call = bound.between(x, out)
    for change in lambda: scale.fill_(0.001), lambda: scale.set_(torch.tensor(0.002)):
        change()
        call()
        for result in bound(x), out:
            assert_same_bits(result, packed_linear(x, packed, activations="fp8", input_scale=scale))
    scale.untyped_storage().resize_(0)
    assert bound(x) is None
    with pytest.raises(RuntimeError, match="freed"):
        packed_linear(x, packed, activations="fp8", input_scale=scale)


@each_rounding
def test_nan_and_infinity_spoil_their_own_row_and_a_zero_row_gives_the_bias(path, options):
    packed, x, bias = pack(7, 100), weights(5, 100), weights(7)
    clean = packed_linear(x, packed, bias, **options)
    x[0, 3], x[1, 99], x[2, 40], x[3] = torch.nan, torch.inf, -torch.inf, 0
    out = packed_linear(x, packed, bias, **options)
    assert out[:3].isnan().all()
    assert torch.equal(out[3], bias)
    assert torch.equal(out[4], clean[4])


@each_rounding
@pytest.mark.parametrize("outlier", [1e30, torch.finfo(torch.float32).max])
def test_an_outlier_costs_only_the_values_that_share_its_scale(options, outlier):
    x = weights(2, 96)
    clean = round_activations(x, **options)
    x[0, 0] = outlier
    rounded, name = round_activations(x, **options), options["activations"]
    if "input_scale" in options:
        reach = {"fp8": 1, "nvfp4": 16}[name]
        assert rounded[0, 0] == pytest.approx({"fp8": 448 * 0.03, "nvfp4": 448 * 6 / 170}[name])
    else:
        reach = {"int8": INT8_BLOCK, "mxfp4": 32, "mxfp8": 32}.get(name, 96)
        assert rounded[0, 0] == pytest.approx(outlier, rel=0.25 if "mx" in name else 1e-5)
        assert not rounded[0, 1:reach].any()
    assert torch.equal(rounded.flatten()[reach:], clean.flatten()[reach:])


@pytest.mark.parametrize("activations", FORMATS)
def test_tiny_rows_stay_finite(activations):
    x = weights(1, 64) * torch.tensor([[1e-30], [1e-37], [1e-42]])
    error = (round_activations(x, activations) - x).abs()
    assert (error <= x.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("activations", ["fp8", "nvfp4"])
@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf, torch.nan])
def test_an_unusable_input_scale_gives_nan(path, activations, scale):
    options = {"activations": activations, "input_scale": torch.tensor(scale)}
    assert packed_linear(weights(2, 32), pack(3, 32), **options).isnan().all()


@each_rounding
def test_derivatives_pass_straight_through(options):
    packed, x, grad = pack(7, 40), weights(3, 40).requires_grad_(), weights(3, 7)
    expected = torch.autograd.grad(packed_linear(x, packed), x, grad)[0]
    for out in (
        packed_linear(x, packed, **options),
        packed_linear(round_activations(x, **options), packed),
    ):
        assert torch.equal(torch.autograd.grad(out, x, grad)[0], expected)
    x = x.detach()
    _, tangent = torch.func.jvp(lambda x: packed_linear(x, packed, **options), (x,), (x,))
    assert torch.equal(tangent, packed_linear(x, packed))
    assert torch.equal(torch.func.jvp(lambda x: round_activations(x, **options), (x,), (x,))[1], x)


@each_rounding
def test_a_bound_linear_rounds_too(library, options):
    packed, x, out = pack(7, 64), weights(1, 64), torch.empty(1, 7)
    bound = pickle.loads(pickle.dumps(BoundLinear(packed, **options)))
    bound.between(x, out)()
    for result in bound(x), out:
        assert_same_bits(result, packed_linear(x, packed, **options))


def test_the_ops_pass_opcheck(device):
    x, scale = weights(3, 40).to(device).requires_grad_(), torch.tensor(9.0, device=device)
    packed = "nvfp4", *quantize_blocks(weights(7, 40).to(device), NAMED[0])[0][1:]
    torch.library.opcheck(torch.ops.fewbits.linear.default, (x, None, False, *packed, "fp8", scale))
    torch.library.opcheck(torch.ops.fewbits.round_activations.default, (x, "int8", None))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "int4"}, "one of 'int8', 'fp8', .*, not 'int4'"),
        ({"input_scale": torch.tensor(1.0)}, "take an input_scale, not None"),
        ({"activations": "int8", "input_scale": torch.tensor(1.0)}, "not 'int8'"),
        ({"activations": "fp8", "input_scale": torch.ones(2)}, r"float32 of shape \(\)"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        packed_linear(weights(1, 32), pack(2, 32), **options)
    with pytest.raises(ValueError, match=message):
        BoundLinear(pack(2, 32), **options)
