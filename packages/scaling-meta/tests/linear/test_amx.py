"""Emulated matmuls on a CPU give the same product with and without MKL's bf16 function."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import in_fp4_too

from fewbits.scaling_meta import Float8Linear, report
from fewbits.scaling_meta._linear import amx

pytestmark = pytest.mark.skipif(amx.gemm() is None, reason="needs AMX, and a torch with MKL")


@settings(max_examples=40, derandomize=True)
@given(st.tuples(*[st.sampled_from([0, 1, 2, 17, 70])] * 3), st.tuples(*[st.booleans()] * 3))
@example((3, 5, 0), (False, False, False))
@example((3, 5, 0), (False, False, True))
def test_any_shape_and_layout_gives_the_exact_product(shape, options):
    (rows, cols, depth), (*transposed, biased) = shape, options
    a, b = (torch.randint(-9, 9, size).bfloat16() for size in ((rows, depth), (depth, cols)))
    a, b = (t.T.contiguous().T if flip else t for t, flip in zip((a, b), transposed, strict=True))
    bias, out = torch.arange(cols) * biased, torch.full((rows, cols), torch.nan)
    amx.multiply(a, b, out, bias if biased else None, 0.25)
    assert torch.equal(out, a.float() @ b.float() / 4 + bias)


def test_operands_that_do_not_fit_never_reach_mkl():
    a, b, out = torch.ones(3, 4).bfloat16(), torch.ones(4, 5).bfloat16(), torch.empty(3, 5)
    wrong = [(a.T, b, out), (a, b.T, out), (a[0], b, out), (a.float(), b, out), (a, b.half(), out)]
    wrong += [(a, b, t) for t in (out[:2], out.half(), torch.empty(5, 3).T, out.to("meta"))]
    for operands in wrong:
        with pytest.raises(RuntimeError, match="needs two bf16 matrices"):
            amx.multiply(*operands, None, 1.0)


@in_fp4_too
@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_only_the_order_of_a_layers_sums_changes(recipe, size, monkeypatch):
    def passes():
        torch.manual_seed(0)
        layer = Float8Linear(70, 40, recipe=recipe)
        layer.bias.data *= size
        x = (size * torch.randn(50, 70)).requires_grad_()
        (out := layer(x)).backward(torch.randn(50, 40))
        return report(layer).paths[""], out, x.grad, layer.weight.grad

    path, *found = passes()
    monkeypatch.setattr(amx, "gemm", lambda: None)
    other_path, *expected = passes()
    assert path.startswith("decoded to bfloat16")
    assert other_path.startswith("decoded to float32")
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= 2**-20 * theirs.abs().max()
