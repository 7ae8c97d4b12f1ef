"""Looking up rows of a quantized table."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from models import SCHEMES, TOKENS, TinyLM

from fewbits.fp_quant import quantize, quantize_model
from fewbits.fp_quant._tensor import quantized

LOOKUPS = {
    "embedding": lambda table, ids: F.embedding(ids, table, padding_idx=0),
    "index_select": lambda table, ids: table.index_select(0, ids.flatten()),
    "index": lambda table, ids: table[ids],
}


@settings(max_examples=50)
@given(
    scheme=st.sampled_from([*SCHEMES, "e2m1:3x16:e4m3-nan"]),
    shape=st.tuples(st.integers(1, 300), st.integers(1, 150)),
    ids_shape=st.lists(st.integers(0, 4), max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    id_dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_a_lookup_is_bitwise_that_of_the_dense_table(scheme, shape, ids_shape, dtype, id_dtype):
    torch.manual_seed(0)
    table = quantize(torch.randn(shape) * torch.rand(shape[0], 1), scheme).to(dtype)
    ids, dense = torch.randint(shape[0], ids_shape, dtype=id_dtype), table.dequantize()
    for lookup in LOOKUPS.values():
        torch.testing.assert_close(lookup(table, ids), lookup(dense, ids), rtol=0, atol=0)
    assert torch.equal(table[ids - shape[0]], dense[ids])


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_only_the_rows_asked_for_are_decoded(lookup, grad_mode, device, monkeypatch):
    table, decoded = quantize(torch.randn(500, 32, device=device), "nvfp4"), []
    dequantize = quantized.dequantize_blocks

    def counting(packed, **options):
        decoded.append(packed.rows)
        return dequantize(packed, **options)

    monkeypatch.setattr(quantized, "dequantize_blocks", counting)
    assert type(LOOKUPS[lookup](table, TOKENS.to(device))) is torch.Tensor
    assert decoded == [TOKENS.numel()]


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("row", [5, -6])
def test_a_row_outside_the_table_is_an_index_error(lookup, row):
    with pytest.raises(IndexError):
        LOOKUPS[lookup](quantize(torch.randn(5, 32), "fp8-block"), torch.tensor([row]))


def test_masks_columns_and_transposes_are_not_taken_for_lookups():
    table, ids = quantize(torch.randn(3, 3), "nvfp4"), torch.tensor([2, 0, 2])
    for read in (
        lambda t: t[ids > 0],
        lambda t: t[:, ids],
        lambda t: t[ids, ids],
        lambda t: t.index_select(1, ids),
        lambda t: F.embedding(ids, t.T),
    ):
        assert torch.equal(read(table), read(table.dequantize()))


def test_a_quantized_tied_table_compiles_into_one_graph_and_passes_gradients():
    model = TinyLM()
    quantize_model(model, {"embed": "fp8-block"})
    torch.compiler.reset()
    outputs = torch.compile(model, fullgraph=True, backend="aot_eager")(TOKENS), model(TOKENS)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(o.sum(), model.out.weight) for o in outputs))
