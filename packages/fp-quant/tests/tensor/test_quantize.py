import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import SCHEMES, packed_bytes

from fewbits.fp_quant import Scheme, quantize
from fewbits.kernels import E5M2, E8M0, Key


@given(
    scheme=st.sampled_from([*SCHEMES, Scheme(E5M2, (2, 5), E8M0)]),
    shape=st.lists(st.integers(0, 9), max_size=4),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    scales=st.sampled_from(["absmax", "search"]),
)
def test_any_shape_comes_back_within_a_step_of_the_format(scheme, shape, dtype, scales):
    x = torch.randn(shape, dtype=dtype)
    q = quantize(x, scheme, scales=scales)
    back = q.dequantize()
    assert (q.shape, q.dtype, str(q.scheme)) == (x.shape, dtype, str(scheme))
    assert (type(back), back.shape, back.dtype) == (torch.Tensor, x.shape, dtype)
    if x.numel():
        assert (back - x).abs().max() <= x.abs().max() * 2.0**-q.scheme.element.mantissa_bits


@pytest.mark.parametrize("scheme", SCHEMES)
def test_ones_and_zeros_are_kept(scheme):
    for x in torch.ones(5, 5), torch.zeros(5, 5), torch.eye(5)[:, 1:]:
        assert torch.equal(quantize(x.bfloat16(), scheme).dequantize(), x.bfloat16())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_views_give_the_bytes_of_their_contiguous_copies(scheme):
    x = torch.randn(4, 40, 6)
    for view in x.transpose(0, 2), x[:, ::3], x[1].T:
        assert packed_bytes(quantize(view, scheme)) == packed_bytes(
            quantize(view.contiguous(), scheme)
        )


@pytest.mark.parametrize(
    ("scheme", "bits", "global_bytes"),
    [("nvfp4", 4.5, 4), ("mxfp4", 4.25, 0), ("mxfp6", 6.25, 0), ("mxfp8", 8.25, 0)],
)
def test_bits_per_weight(scheme, bits, global_bytes):
    assert (
        quantize(torch.randn(64, 256), scheme).packed_nbytes == 64 * 256 * bits / 8 + global_bytes
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_non_finite_values_are_counted_in_the_error(scheme):
    x = torch.tensor([1, torch.nan, torch.nan, -torch.inf])
    with pytest.raises(ValueError, match=f"2 NaN and 1 infinite values, which {scheme} cannot"):
        quantize(x, scheme)


def test_stochastic_rounding_follows_the_key_and_keeps_the_mean():
    x = torch.tensor([6.0] + [1.1] * 15).repeat(4096, 1)
    first, again, other = (
        quantize(x, "nvfp4", rounding="stochastic", key=Key((0, word))) for word in (1, 1, 2)
    )
    assert packed_bytes(first) == packed_bytes(again) != packed_bytes(other)
    assert first.dequantize()[:, 1:].mean() == pytest.approx(1.1, abs=0.004)


def test_bad_arguments_are_named():
    x = torch.ones(4)
    for arguments, kind, message in [
        ((x.double(), "fp8"), TypeError, "is torch.float64"),
        ((x.long(), "fp8"), TypeError, "is torch.int64"),
        (([1.0], "fp8"), TypeError, "dense tensor, not list"),
        ((x.to_sparse(), "fp8"), TypeError, "not torch.sparse_coo"),
        ((quantize(x, "fp8"), "fp8"), TypeError, "already fp8"),
        ((x, "int4"), ValueError, "Unknown scheme 'int4'"),
        ((x, 4), TypeError, "Expected a Scheme"),
    ]:
        with pytest.raises(kind, match=message):
            quantize(*arguments)
    with pytest.raises(ValueError, match="not 'best'"):
        quantize(x, "fp8", scales="best")


def test_quantizing_traces_into_one_graph():
    def layer(x, weight):
        return torch.nn.functional.linear(x, quantize(weight, "nvfp4"))

    inputs = torch.randn(2, 3, 40)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), layer(*inputs))
