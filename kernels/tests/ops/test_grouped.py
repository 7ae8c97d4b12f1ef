import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import DTYPES, NAMED, assert_same_bits, assert_within_bound, weights

from fewbits.kernels import (
    BoundLinear,
    PackedMatrix,
    dequantize_blocks,
    grouped_linear,
    packed_linear,
    quantize_blocks,
    round_activations,
)
from fewbits.kernels._bound_experts import BoundExperts


def stack(count, rows, cols, scheme=NAMED[0]):
    """A packed stack whose experts differ in size, and the values of each expert."""
    values = weights(count, rows, cols, seed=1) * torch.logspace(-2, 1, count)[:, None, None]
    if not scheme.has_global_scale:
        packed = quantize_blocks(values.flatten(0, 1), scheme)[0]
        return packed, dequantize_blocks(packed).view(values.shape)
    experts = [quantize_blocks(matrix, scheme)[0] for matrix in values]
    _, _, codes, scales, global_scales = zip(*experts, strict=True)
    parts = torch.cat(codes), torch.cat(scales), torch.stack(global_scales)
    return PackedMatrix(scheme, cols, *parts), torch.stack(list(map(dequantize_blocks, experts)))


def test_each_run_of_rows_has_its_own_global_scale(path):
    packed, values = stack(3, 5, 40)
    weight, x, bias = values.flatten(0, 1), weights(2, 40), weights(15)
    assert_same_bits(dequantize_blocks(packed), weight)
    assert_within_bound(packed_linear(x, packed, bias), x, weight, bias)
    out = packed_linear(x, packed, activations="int8")
    assert_within_bound(out, round_activations(x, "int8"), weight)
    assert_within_bound(packed_linear(bias[None], packed, transposed=True), bias[None], weight.T)


def test_any_slice_of_rows_and_a_bound_linear_keep_the_global_scales(library):
    packed, values = stack(3, 4, 20)
    for start, stop in itertools.combinations_with_replacement(range(13), 2):
        rows = dequantize_blocks(packed.slice_rows(start, stop))
        assert_same_bits(rows, values.flatten(0, 1)[start:stop])
    x = weights(1, 20)
    assert_same_bits(BoundLinear(packed)(x), packed_linear(x, packed))


@pytest.mark.parametrize("shape", [(0,), (5,), (3, 1)])
def test_global_scales_must_divide_the_rows(shape):
    with pytest.raises(ValueError, match="global scale must be"):
        stack(3, 4, 20)[0]._replace(global_scale=torch.ones(shape)).validate()


@settings(max_examples=25)
@given(
    scheme=st.sampled_from(NAMED[:1] * 4 + NAMED),
    shape=st.tuples(st.integers(1, 4), st.integers(1, 40), st.sampled_from([7, 32, 100, 128])),
    pairs=st.tuples(st.integers(1, 7), st.integers(1, 3)),
    dtype=st.sampled_from(DTYPES),
    activations=st.sampled_from([None, "int8", "nvfp4"]),
    flags=st.tuples(st.booleans(), st.booleans()),
)
def test_each_row_meets_its_expert(path, scheme, shape, pairs, dtype, activations, flags):
    (packed, values), count, (is_shared, transposed) = stack(*shape, scheme), shape[0], flags
    values = values.mT if transposed else values
    experts = torch.randint(count + 1, pairs, generator=torch.Generator().manual_seed(sum(shape)))
    x = weights(*pairs[: 2 - is_shared], values.shape[2], dtype=dtype)
    bias = weights(*values.shape[:2])
    scales = torch.linspace(50, 200, count) if activations == "nvfp4" else None
    options = {"transposed": transposed, "activations": activations, "input_scale": scales}
    out = grouped_linear(x, packed, experts, bias, num_experts=count, **options)
    assert not out[experts == count].any()
    for index in range(count):
        rows = (x[:, None].expand(*pairs, -1) if is_shared else x)[experts == index]
        if activations:
            scale = None if scales is None else scales[index]
            rows = round_activations(rows, activations, input_scale=scale)
        assert_within_bound(out[experts == index], rows, values[index], bias[index], dtype=dtype)


@pytest.mark.parametrize("runs", [2, 6])
def test_global_scales_need_not_line_up_with_the_experts(path, runs):
    packed, values = stack(runs, 24 // runs, 32)
    x, bias, experts = weights(4, 32), weights(3, 8), torch.tensor([2, 0, 3, 1])
    scales = torch.tensor([0.01, 0.1, 1.0])
    options = {"num_experts": 3, "activations": "fp8", "input_scale": scales}
    out = grouped_linear(x, packed, experts, bias, **options)
    assert not out[2].any()
    for row, index in (0, 2), (1, 0), (3, 1):
        rounded = round_activations(x[row], "fp8", input_scale=scales[index])
        assert_within_bound(out[row], rounded, values.view(3, 8, 32)[index], bias[index])


@pytest.mark.parametrize("shape", [(4, 40), (4, 2, 40)])
def test_derivatives_are_those_of_the_dequantized_experts(shape):
    (packed, values), experts = stack(3, 5, 40), torch.tensor([[2, 0], [3, 2], [0, 2], [2, 2]])
    inputs, grad = (weights(*shape), weights(3, 5)), weights(4, 2, 5)

    def ours(x, bias):
        return grouped_linear(x, packed, experts, bias, num_experts=3, activations="int8")

    def plain(x, bias):
        out = (values[experts % 3] @ x.view(4, -1, 40, 1)).squeeze(-1) + bias[experts % 3]
        return out * (experts < 3)[..., None]

    def derivatives(function):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        backward = torch.autograd.grad(function(*leaves), leaves, grad)
        return backward, torch.func.jvp(function, inputs, inputs)[1]

    torch.testing.assert_close(derivatives(ours), derivatives(plain), rtol=1e-4, atol=1e-4)


def test_the_op_passes_opcheck(device):
    packed = "nvfp4", 40, *(part.to(device) for part in stack(3, 5, 40)[0][2:])
    x, bias = (weights(*shape).to(device).requires_grad_() for shape in [(2, 40), (3, 5)])
    experts = torch.tensor([[2, 0], [1, 2]], device=device)
    arguments = x, experts, bias, 3, False, *packed, "int8", None
    torch.library.opcheck(torch.ops.fewbits.grouped_linear.default, arguments)


@pytest.mark.parametrize(
    ("experts", "count", "error", "message"),
    [
        ([0, 4], 3, IndexError, "from 0 to 3"),
        ([-1, 0], 3, IndexError, "from 0 to 3"),
        ([0, 1, 2], 3, ValueError, r"must have shape \(2,\)"),
        ([0.0, 1.0], 3, TypeError, "int32 or int64"),
        ([0, 1], 4, ValueError, "15 rows cannot be those of 4 experts"),
    ],
)
def test_bad_experts_are_refused(experts, count, error, message):
    with pytest.raises(error, match=message):
        grouped_linear(weights(2, 32), stack(3, 5, 32)[0], torch.tensor(experts), num_experts=count)


def test_no_rows_give_no_rows():
    experts = torch.zeros(0, 2, dtype=torch.int32)
    out = grouped_linear(weights(0, 32), stack(3, 5, 32)[0], experts, num_experts=3)
    assert out.shape == (0, 2, 5)


@pytest.mark.parametrize("activations", [None, "int8", "fp8"])
@pytest.mark.parametrize("shape", [(4, 40), (4, 2, 40)])
def test_bound_experts_give_the_same_bits_or_step_aside(library, shape, activations):
    packed, experts = stack(3, 5, 40)[0], torch.tensor([[2, 0], [3, 2], [0, 2], [1, 1]])
    scales = torch.tensor([0.01, 0.1, 1.0]) if activations == "fp8" else None
    options = {"activations": activations, "input_scale": scales}
    bound, x, bias = BoundExperts(packed, 3, **options), weights(*shape), weights(3, 5)
    expected = grouped_linear(x, packed, experts, bias, num_experts=3, **options)
    assert_same_bits(bound(x, experts, bias), expected)
    packed.codes.share_memory_()  # which moves them
    assert_same_bits(bound(x, experts, bias), expected)
    for arguments in (
        *((x, ids) for ids in (experts + 1, experts - 1, experts.int(), experts[:3], experts[0])),
        (x, experts.T.contiguous().T),
        (x[..., :32].contiguous(), experts),
        (x, experts, bias[0]),
        (x.clone().requires_grad_(), experts),
    ):
        assert bound(*arguments) is None
    assert BoundExperts(stack(6, 2, 40)[0], 3)(x, experts) is None
