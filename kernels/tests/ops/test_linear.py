import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import (
    DTYPES,
    NAMED,
    SCHEMES,
    assert_same_packed,
    assert_within_bound,
    off_by_one,
    schemes,
    weights,
)

from fewbits.kernels import E5M2, Scheme, dequantize_blocks, packed_linear, quantize_blocks


def pack(rows, cols, scheme=NAMED[0]):
    return quantize_blocks(weights(rows, cols, seed=1), scheme)[0]


@given(
    scheme=schemes,
    batch=st.just(1) | st.integers(1, 9),
    shape=st.tuples(st.integers(1, 20), st.integers(1, 300)),
    dtype=st.sampled_from(DTYPES),
    bias_dtype=st.sampled_from([None, *DTYPES]),
)
def test_each_output_is_within_the_bound(path, scheme, batch, shape, dtype, bias_dtype):
    packed, x = pack(*shape, scheme), weights(batch, shape[1], dtype=dtype)
    bias = bias_dtype and weights(shape[0], dtype=bias_dtype)
    assert_within_bound(packed_linear(x, packed, bias), x, dequantize_blocks(packed), bias)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(
    ("batch", "rows", "cols"),
    [(1, 7, 8300), (3, 7, 4200), (1, 201, 70), (4, 201, 70), (5, 101, 2100), (590, 7, 130)],
)
def test_each_column_meets_its_own_weight_across_chunks_and_tasks(path, scheme, batch, rows, cols):
    # With few inputs set the bound is tight, where over a long row it could hide a lost term.
    packed = pack(rows, cols, scheme)
    weight = dequantize_blocks(packed).double()
    for seed, dtype in enumerate(DTYPES):
        x = weights(batch, cols, dtype=dtype, seed=seed)
        used = torch.zeros(cols, dtype=torch.bool)
        used[seed::67] = used[-1] = True
        assert_within_bound(packed_linear(x * used, packed), x[:, used], weight[:, used])
        assert_within_bound(packed_linear(x, packed), x, weight)


@given(
    scheme=schemes,
    batch=st.sampled_from([1, 9, 17, 40, 97]),
    shape=st.tuples(st.integers(1, 70), st.sampled_from([32, 160, 384])),
    dtype=st.sampled_from(DTYPES),
)
def test_rows_of_whole_words_are_within_the_bound(path, scheme, batch, shape, dtype):
    packed, x = pack(*shape, scheme), weights(batch, shape[1], dtype=dtype)
    assert_within_bound(packed_linear(x, packed), x, dequantize_blocks(packed))


@pytest.mark.parametrize("scheme", NAMED, ids=str)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_code_and_scale_is_multiplied_exactly(path, scheme, dtype):
    # One input is set in each row, so each output is one product.
    packed, generator = pack(16, 32, scheme), torch.Generator().manual_seed(0)
    packed.codes.random_(generator=generator)
    if packed.scales.dtype == torch.uint8:
        low, high = (0, 256) if scheme.has_global_scale else (110, 130)
        packed.scales.random_(low, high, generator=generator)
    weight = dequantize_blocks(packed)
    sound = weight.isfinite().all(1)
    x = torch.diag((weights(32).clamp(-1, 1) / 16).to(dtype))
    for rows in x[:2], x[2:6], x[6:14], x[14:]:
        out = packed_linear(rows, packed)
        assert torch.equal(out.isnan().all(0), ~sound)
        assert_within_bound(out[:, sound], rows[:, rows.any(0)], weight[sound][:, rows.any(0)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_infinite_input_gives_infinity(path, dtype):
    x = torch.ones(2, 64, dtype=dtype)
    x[1, 3] = -torch.inf
    packed, _ = quantize_blocks(torch.ones(3, 64), Scheme.parse("mxfp4"))
    assert packed_linear(x, packed).tolist() == [[64] * 3, [-torch.inf] * 3]


@pytest.mark.parametrize("scheme", NAMED[:3], ids=str)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_tensors_may_start_at_any_address(path, scheme, dtype):
    packed, x = pack(5, 64, scheme), weights(3, 64, dtype=dtype)
    moved = packed._replace(codes=off_by_one(packed.codes), scales=off_by_one(packed.scales))
    weight = dequantize_blocks(packed)
    assert torch.equal(dequantize_blocks(moved), weight)
    for each in packed, moved, packed._replace(scales=moved.scales):
        assert_within_bound(packed_linear(off_by_one(x), each), x, weight)
    assert_same_packed(quantize_blocks(off_by_one(x), scheme)[0], quantize_blocks(x, scheme)[0])


@pytest.mark.parametrize("name", ["mxfp4", "mxfp6", "mxfp8"])
def test_the_identity_gives_the_weight_exactly(path, name):
    packed, identity = pack(9, 161, Scheme.parse(name)), torch.eye(161, dtype=torch.bfloat16)
    expected = dequantize_blocks(packed, dtype=torch.bfloat16).T
    assert torch.equal(packed_linear(identity, packed), expected)
    assert torch.equal(torch.stack([packed_linear(row, packed) for row in identity]), expected)


@pytest.mark.parametrize("scheme", NAMED, ids=str)
def test_a_nan_reaches_its_own_outputs_and_no_others(path, scheme):
    packed, x = pack(7, 70, scheme), weights(3, 70)
    x[1, 69] = torch.nan
    assert packed_linear(x, packed).isnan().tolist() == [[False] * 7, [True] * 7, [False] * 7]
    assert packed_linear(x[1], packed).isnan().all()
    assert packed_linear(x[1].bfloat16(), packed).isnan().all()
    if scheme.block[0] == 1 and not scheme.has_global_scale:
        weight = weights(7, 70)
        weight[2, 69] = torch.inf
        for rows in x[:1], x[:1].bfloat16(), x[::2]:
            out = packed_linear(rows, quantize_blocks(weight, scheme)[0])
            assert out.isnan().tolist() == [[i == 2 for i in range(7)]] * len(rows)


@pytest.mark.parametrize("scheme", NAMED[:2], ids=str)
@pytest.mark.parametrize("gap", [0, 13, 14, 15, 16, 31, 32, 33, 47, 90, 110])
def test_a_tiny_input_beside_a_large_one_is_not_rounded(path, scheme, gap):
    weight = weights(5, 4200)
    weight[:, [8, 4192]] = 0  # so that only the tiny inputs count
    packed, x = quantize_blocks(weight, scheme)[0], torch.zeros(4200, dtype=torch.bfloat16)
    tiny = [9, 15, 4199]
    x[[8, 4192]], x[tiny] = 3.0, torch.tensor([255, -129, 203]).bfloat16() * 2.0 ** (-6 - gap)
    assert_within_bound(packed_linear(x, packed), x[tiny], dequantize_blocks(packed)[:, tiny])


@given(spread=st.integers(0, 20), seed=st.integers(0, 99))
def test_one_bf16_row_of_any_dynamic_range_is_within_the_bound(path, spread, seed):
    exponents = torch.rand(200, generator=torch.Generator().manual_seed(seed)) * spread
    packed, x = pack(3, 200), (weights(200, seed=seed) * exponents.exp2()).bfloat16()
    assert_within_bound(packed_linear(x, packed), x, dequantize_blocks(packed))


@pytest.mark.parametrize("scheme", [*NAMED, Scheme(E5M2, (1, None))], ids=str)
@pytest.mark.parametrize("cols", [255, 289])
def test_each_column_of_a_few_bf16_rows_meets_its_own_code(path, scheme, cols):
    # An output is the sum of a few products, from columns that are far apart.
    packed = pack(19, cols, scheme)
    packed.codes[:, :-1].random_(generator=torch.Generator().manual_seed(cols))
    if scheme.element.bits == 8:
        packed.codes[packed.codes & 0x7F > scheme.element._max_code] = 1
    weight = dequantize_blocks(packed)
    x = weights(cols, dtype=torch.bfloat16) * (torch.arange(cols) % 70 == torch.arange(70)[:, None])
    for rows in x.split([1, 2, 3, 4] * 7):
        used = rows.any(0)
        assert_within_bound(packed_linear(rows, packed), rows[:, used], weight[:, used])


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("batch", [1, 2, 5])
def test_a_nan_code_reaches_its_output(path, batch, dtype):
    packed = pack(5, 70, Scheme.parse("fp8"))
    packed.codes[1, 3], packed.codes[4, 69] = 0x7F, 0xFF
    out = packed_linear(weights(batch, 70, dtype=dtype), packed)
    assert out.isnan().tolist() == [[False, True, False, False, True]] * batch


def test_any_shape_and_stride(path):
    packed, bias = pack(6, 40), weights(12)[::2]
    for x in (
        weights(40),
        weights(2, 3, 40),
        weights(40, 5).T,
        weights(3, 81)[:, 1::2],
        weights(0, 40),
    ):
        assert_within_bound(packed_linear(x, packed, bias), x, dequantize_blocks(packed), bias)
    assert torch.equal(packed_linear(torch.ones(2, 0), pack(6, 0), bias), bias.expand(2, 6))
    assert packed_linear(torch.ones(2, 40), pack(0, 40)).shape == (2, 0)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_the_transposed_matmul_is_within_the_bound(scheme):
    packed, x, bias = pack(300, 5000, scheme), weights(2, 300), weights(5000)
    out = packed_linear(x, packed, bias, transposed=True)
    assert_within_bound(out, x, dequantize_blocks(packed).T, bias)


@pytest.mark.parametrize("shape", [(40,), (3, 40), (2, 3, 40)])
def test_first_and_second_gradients_are_those_of_the_dequantized_layer(shape):
    packed = pack(6, 40)

    def gradients(layer):
        x, bias = weights(*shape).requires_grad_(), weights(6).requires_grad_()
        first = torch.autograd.grad(layer(x, bias).square().sum(), (x, bias), create_graph=True)
        return *first, *torch.autograd.grad(first[0].sum(), (x, bias))

    torch.testing.assert_close(
        gradients(lambda x, bias: packed_linear(x, packed, bias)),
        gradients(lambda x, bias: x @ dequantize_blocks(packed).T + bias),
        rtol=1e-4,
        atol=1e-3,
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_autocast_does_not_lower_the_sums(path, transposed):
    packed, x = pack(40, 40), weights(3, 40)
    expected = packed_linear(x, packed, transposed=transposed)
    with torch.autocast("cpu"):
        assert torch.equal(packed_linear(x, packed, transposed=transposed), expected)


def test_mismatches_are_named():
    with pytest.raises(ValueError, match=r"takes 40 features .* shape \(2, 41\)"):
        packed_linear(torch.ones(2, 41), pack(6, 40))
    with pytest.raises(ValueError, match=r"bias must have shape \(6,\)"):
        packed_linear(torch.ones(2, 40), pack(6, 40), torch.ones(5))
    with pytest.raises(TypeError, match=r"not torch\.int64"):
        packed_linear(torch.ones(2, 40).long(), pack(6, 40))
