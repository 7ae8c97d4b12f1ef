"""Arguments that a kernel would misread are refused, or copied first."""

import pytest
import torch
from samples import NAMED, assert_same_bits, assert_same_packed, weights
from torch.autograd import forward_ad

from fewbits.kernels import (
    E4M3,
    Key,
    Scheme,
    adamw_step_,
    backend,
    cast_fp8,
    decode,
    dequantize_blocks,
    encode,
    keyed_dropout,
    keyed_uniform_,
    largest_magnitudes,
    packed_linear,
    quantize_blocks,
)
from fewbits.kernels._backends import reference

KEY = Key((1, 2))


def packed():
    return quantize_blocks(weights(6, 32), NAMED[0])[0]


def strided(tensor):
    """The same values, with a gap after each."""
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


def step(param, grad, codes=None, **options):
    codes = torch.zeros(param.shape, dtype=torch.uint8) if codes is None else codes
    squares = torch.zeros(param.shape, dtype=torch.bfloat16)
    settings = {"step": 1, "lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0}
    adamw_step_(param, grad, codes, squares, noise=1, **settings | options)
    return param


REFUSED = {
    "columns must be from": lambda: keyed_dropout(weights(4), 0.5, KEY, col_offset=(1 << 58) - 3),
    "not torch.int32": lambda: keyed_dropout(weights(2, 4), 0.5, KEY, rows=torch.arange(2).int()),
    "gradient must be": lambda: step(weights(4), weights(4).half()),
    "input must be a matrix": lambda: quantize_blocks(weights(2, 2, 16), NAMED[0]),
    "input must be float32": lambda: quantize_blocks(weights(2, 16).double(), NAMED[0]),
    "takes 32 features on cpu": lambda: packed_linear(weights(32).to("meta"), packed()),
    "bias must have shape": lambda: packed_linear(weights(32), packed(), weights(6).to("meta")),
    "bias must be float32": lambda: packed_linear(weights(32), packed(), weights(6).double()),
    "rows must be int64": lambda: keyed_dropout(
        weights(2, 4), 0.5, KEY, rows=torch.arange(2, device="meta")
    ),
    "E8M0 scales": lambda: cast_fp8(weights(2, 32), Scheme(E4M3, 32, E4M3)),
    "first moment must be": lambda: step(weights(4), weights(4), torch.zeros(3, dtype=torch.uint8)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()


def test_strided_arguments_give_the_same_bits(path):
    x, weight, codes = weights(3, 32), packed(), encode(weights(40), E4M3)
    for part in "codes", "scales":
        gapped = weight._replace(**{part: strided(getattr(weight, part))})
        assert_same_bits(packed_linear(x, gapped), packed_linear(x, weight))
    assert_same_bits(decode(strided(codes), E4M3), decode(codes, E4M3))
    assert_same_bits(step(x.clone(), strided(x)), step(x.clone(), x))
    rows = torch.tensor([5, 9, 2])
    assert_same_bits(
        keyed_dropout(x, 0.5, Key(strided(KEY.words)), rows=strided(rows)),
        keyed_dropout(x, 0.5, KEY, rows=rows),
    )
    amax, fp8 = largest_magnitudes(x, lines=True), Scheme.parse("fp8")
    assert_same_packed(cast_fp8(x, fp8, amax=strided(amax))[0], cast_fp8(x, fp8)[0])


@pytest.mark.parametrize(
    "overwrite", [lambda t: keyed_uniform_(t, KEY), lambda t: step(t, weights(4))]
)
def test_autograd_notices_that_a_saved_tensor_was_overwritten(overwrite):
    saved = weights(4)
    loss = (weights(4).requires_grad_() * saved).sum()
    overwrite(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize(
    ("op", "forward"),
    [
        ("dequantize", lambda x: packed_linear(x, packed())),
        ("random", lambda x: keyed_dropout(x, 0.5, KEY)),
    ],
)
def test_a_backward_pass_keeps_the_back_end_of_its_forward_pass(monkeypatch, op, forward):
    with backend("reference"):
        loss = forward(weights(32).requires_grad_()).sum()
    calls, original = [], getattr(reference, op)
    monkeypatch.setattr(reference, op, lambda *arguments: calls.append(original(*arguments)))
    loss.backward()
    assert len(calls) == 1


def test_forward_mode_gives_the_tangent_and_not_zeros():
    weight, tangent = packed(), weights(32, seed=1)
    with forward_ad.dual_level():
        out = packed_linear(forward_ad.make_dual(weights(32), tangent), weight)
        actual = forward_ad.unpack_dual(out).tangent
    torch.testing.assert_close(actual, dequantize_blocks(weight) @ tangent)
