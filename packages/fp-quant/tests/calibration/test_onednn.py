"""Calibration's matmuls give the same values through oneDNN, on whatever processor this is."""

import copy

import pytest
import torch
from torch import nn

from fewbits.fp_quant import quantize_model
from fewbits.fp_quant._calibration import matmul

pytestmark = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="needs a torch with oneDNN"
)
aten = torch.ops.aten
LAYOUTS = {
    "by rows": lambda rows, cols: torch.randn(rows, cols),
    "by columns": lambda rows, cols: torch.randn(cols, rows).T,
    "with gaps": lambda rows, cols: torch.randn(rows, cols + 3)[:, 3:],
    "expanded": lambda rows, cols: torch.randn(cols).expand(rows, cols),
}


@pytest.fixture
def calls(monkeypatch):
    """Sends products of every size to oneDNN, and lists their weights."""
    weights, linear = [], matmul.onednn_linear
    monkeypatch.setattr(matmul, "_is_amd_with_avx512", lambda: True)
    monkeypatch.setattr(matmul, "_FEWEST_TERMS", 1)
    monkeypatch.setattr(matmul, "onednn_linear", lambda *a: weights.append(a[1]) or linear(*a))
    return weights


@pytest.mark.parametrize("first", LAYOUTS)
@pytest.mark.parametrize("second", LAYOUTS)
def test_every_layout_gives_the_product_in_fp32(first, second, calls):
    left, right, bias = LAYOUTS[first](37, 50), LAYOUTS[second](50, 21), torch.randn(42)[::2]
    exact, total = left.double() @ right.double(), torch.ones(37, 21)
    matmul.add_product(total, left, right)
    for found, expected in (
        (total, exact + 1),
        (matmul.product(left, right), exact),
        (matmul.run_op(aten.addmm.default, (bias, left, right), {}), exact + bias),
    ):
        torch.testing.assert_close(found, expected.float(), rtol=0, atol=2e-5)
    assert len(calls) == 3
    assert all(weight.is_contiguous() or weight.T.is_contiguous() for weight in calls)


def test_other_products_are_left_to_torch(calls, monkeypatch):
    x = torch.randn(8, 8)
    for args, kwargs in ((x, x, x), {}), ((x[0], x, x), {"beta": 2}), ([x.double()] * 3, {}):
        found = matmul.run_op(aten.addmm.default, args, kwargs)
        assert torch.equal(found, torch.addmm(*args, **kwargs))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        matmul.run_op(aten.mm.default, (x, x[:4]), {})
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert torch.equal(matmul.product(x, x), x @ x)
    assert not calls


def test_calibration_is_as_good_as_without_it(calls, monkeypatch):
    blocks = (nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64)) for _ in range(2))
    dense, x = nn.Sequential(*blocks), torch.randn(1024, 16) @ torch.randn(16, 64)

    def error():
        model = copy.deepcopy(dense)
        quantize_model(model, "nvfp4", calibration=x.split(256), progress=False)
        return (model(x) - dense(x)).norm().item()

    with_onednn = error()
    assert calls
    monkeypatch.setattr(matmul, "_is_amd_with_avx512", lambda: False)
    assert with_onednn == pytest.approx(error(), rel=0.05)
