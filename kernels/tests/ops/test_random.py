import hashlib
import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import DTYPES, assert_same_bits, off_by_one, weights

from fewbits.kernels import Key, backend, keyed_dropout, keyed_normal_, keyed_uniform_, philox4x32
from fewbits.kernels._backends import draw as _draw
from fewbits.kernels._backends.reference import streams as _reference_random

KEY = Key((0x243F6A88, 0x85A308D3))
DRAWS = {
    "dropout": lambda x, key=KEY, **place: keyed_dropout(x, 0.3, key, **place),
    "uniform": lambda x, key=KEY, **place: keyed_uniform_(x.clone(), key, -0.3, 1.7, **place),
    "normal": lambda x, key=KEY, **place: keyed_normal_(x.clone(), key, 0.1, 2.0, **place),
    "cut": lambda x, key=KEY, **place: keyed_normal_(x.clone(), key, 1.0, 0.7, 1.3, 5.0, **place),
}
every_draw = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
# Random123's known answers: counter, key, result.
KNOWN = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344",
        "a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]


@pytest.mark.parametrize("case", KNOWN, ids=range(3))
def test_philox_gives_the_known_answers(path, case):
    counter, key, expected = ([int(word, 16) for word in text.split()] for text in case)
    assert philox4x32(torch.tensor(counter), tuple(key)).tolist() == expected
    many = (torch.tensor(counter) - (1 << 32)).expand(3, 7, 4)
    assert philox4x32(many, Key(key)).tolist() == [[expected] * 7] * 3


@pytest.mark.native
def test_philox_equals_the_reference(path):
    counter = off_by_one(torch.empty(70001, 4, dtype=torch.int64).random_(-(1 << 63), None))
    with backend("reference"):
        expected = philox4x32(counter, KEY)
    assert torch.equal(philox4x32(counter, KEY), expected)


def test_a_value_comes_from_the_documented_counter(path):
    row, col = (7 << 32) + 9, (5 << 34) + 6
    value = keyed_uniform_(torch.empty(1, 1), KEY, rows=torch.tensor([row]), col_offset=col)
    assert value == (philox4x32(torch.tensor([1, 5 + (1 << 24), 9, 7]), KEY)[2] >> 8) / 2**24


GOLDEN = {
    "dropout": "5bc2d7117704c9bf",
    "uniform": "1621583780a66789",
    "normal": "b6572e252180661e",
    "cut": "967e3661ebf9e515",
}


@pytest.mark.parametrize("name", DRAWS)
def test_the_streams_never_change(path, name):
    """Users' runs are reproduced from these, so they are a stored format."""
    digest = hashlib.sha256()
    for dtype in DTYPES:
        values = DRAWS[name](torch.ones(9, 1000, dtype=dtype), col_offset=3)
        digest.update(bytes(values.view(torch.uint8).flatten().tolist()))
    assert digest.hexdigest()[:16] == GOLDEN[name]


@given(
    name=st.sampled_from(list(DRAWS)),
    shape=st.tuples(st.integers(1, 5), st.sampled_from([32, 96]) | st.integers(1, 150)),
    dtype=st.sampled_from(DTYPES),
    col_offset=st.sampled_from([0, 1, 2, 3, 64, (1 << 34) - 22, 1 << 57]),
    first_row=st.sampled_from([0, -2, (1 << 32) - 2, (1 << 62)]),
    key=st.tuples(st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1)),
)
@pytest.mark.native
def test_bits_equal_the_reference(path, name, shape, dtype, col_offset, first_row, key):
    x = weights(*shape, dtype=dtype)
    place = {"key": Key(key), "rows": first_row + torch.arange(len(x)), "col_offset": col_offset}
    with backend("reference"):
        expected = DRAWS[name](x, **place)
    assert_same_bits(DRAWS[name](x, **place), expected)


@every_draw
@pytest.mark.parametrize("shape", [(1, 70001), (1100, 70)], ids=str)
@pytest.mark.native
def test_bits_equal_the_reference_across_chunks_and_threads(path, draw, shape):
    x = weights(*shape)
    with backend("reference"):
        expected = draw(x, col_offset=1)
    assert_same_bits(draw(x, col_offset=1), expected)


@every_draw
def test_a_piece_in_any_layout_gets_its_part_of_the_whole(device, draw):
    x, ids = weights(4, 6, 50).to(device), torch.arange(24, device=device).view(4, 6)
    whole = draw(x)
    assert_same_bits(whole.cpu(), draw(x.cpu()))
    assert_same_bits(draw(x, KEY.to(device)).cpu(), whole.cpu())
    assert torch.equal(
        draw(x[1:, ::2, 7:30], rows=ids[1:, ::2], col_offset=7), whole[1:, ::2, 7:30]
    )
    assert torch.equal(draw(x.mT.contiguous().mT), whole)
    assert torch.equal(draw(x[0, 0]), whole[0, 0])
    assert torch.equal(draw(x[0, 0, 0]), whole[0, 0, 0])
    assert draw(x[:0]).shape == (0, 6, 50)
    assert draw(x[..., :0]).shape == (4, 6, 0)


@pytest.mark.parametrize(
    ("low", "high"), [(-math.inf, math.inf), (-2, 2), (0, math.inf), (5, 6), (-math.inf, -9.5)]
)
def test_normal_values_are_the_quantiles_of_their_bits(low, high):
    ends = (2.0 ** torch.linspace(0, 31, 20001, dtype=torch.float64)).long() - 1
    bits = torch.cat([ends, 2**32 - 1 - ends, torch.arange(0, 1 << 32, 40009)])
    constants = _draw.normal_constants(0.0, 1.0, low, high, torch.float32)
    up = ((bits >> 1).double() + 0.5) / 2**31
    below, above = (math.erfc(bound / math.sqrt(2)) / 2 for bound in (-low, high))
    far = [math.erfc(bound / math.sqrt(2)) / 2 for bound in (-high, low)]
    mass = far[0] - below if high < 0 else far[1] - above
    p, q = below + up * mass, above + (1 - up) * mass
    exact = torch.where(p < q, torch.special.ndtri(p), -torch.special.ndtri(q))
    error = _reference_random._standard_normal(bits, constants) - exact
    assert (error.abs() <= 1e-6 * exact.abs().clamp(min=0.3)).all()


def kolmogorov(probabilities):
    """Above 1.95 for one true sample in a thousand."""
    ranks = (torch.arange(probabilities.numel()) + 0.5).double() / probabilities.numel()
    return (probabilities.flatten().sort().values - ranks).abs().max() * len(ranks) ** 0.5


def assert_binomial(hits, probability):
    mean = hits.numel() * probability
    assert abs(int(hits.sum()) - mean) <= 4 * math.sqrt(mean * (1 - probability))


def test_the_distributions_are_right_with_their_tails(device):
    x, cdf = torch.ones(2048, 2048, device=device), torch.special.ndtr
    assert kolmogorov((DRAWS["uniform"](x[:256]).cpu().double() + 0.3) / 2) < 1.95
    normal = (DRAWS["normal"](x).cpu().double() - 0.1) / 2
    assert kolmogorov(cdf(normal[:256])) < 1.95
    for sigmas in 2, 3, 4, 4.5:
        for tail in normal > sigmas, normal < -sigmas:
            assert_binomial(tail, math.erfc(sigmas / math.sqrt(2)) / 2)
    cut = cdf((DRAWS["cut"](x[:256]).cpu().double() - 1) / 0.7)
    low, high = cdf(torch.tensor([0.3, 4]).double() / 0.7)
    assert kolmogorov((cut - low) / (high - low)) < 1.95
    for p in 0, 1e-5, 0.1, 0.5, 0.999, 1:
        dropped = keyed_dropout(x, p, KEY)
        assert_binomial(dropped == 0, p)
        assert p == 1 or dropped.max() == torch.tensor(1 / (1 - p))


def test_neighbouring_keys_rows_columns_and_purposes_are_uncorrelated():
    x = torch.ones(512, 512)
    k0, k1 = KEY.words.tolist()
    streams = [draw(x) for draw in (DRAWS["dropout"], DRAWS["uniform"], DRAWS["normal"])]
    streams += [DRAWS["uniform"](x, Key(key)) for key in [(k0 + 1, k1), (k0, k1 + 1), (k1, k0)]]
    streams += [DRAWS["uniform"](x, col_offset=shift) for shift in (1, 2, 3, 4, 1 << 34)]
    streams += [DRAWS["uniform"](x, rows=torch.arange(512) + shift) for shift in (1, 2, 1 << 32)]
    streams.append(streams[1].T)
    correlations = torch.corrcoef(torch.stack([stream.flatten() for stream in streams]))
    assert correlations.fill_diagonal_(0).abs().max() < 4.5 / 512


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rounding_to_the_dtype_stays_within_the_interval(path, dtype):
    x = torch.empty(8, 1000, dtype=dtype)
    uniform = keyed_uniform_(x, KEY, 0.99, 1.0).double()
    assert 0.99 <= uniform.min() < uniform.max() < 1
    cut = keyed_normal_(x, KEY, 0.0, 100.0, -0.1, 0.1).double()
    assert -0.1 <= cut.min() < -0.099 < 0.099 < cut.max() <= 0.1
    assert (keyed_uniform_(x, KEY, 0.1, 0.1) == torch.tensor(0.1, dtype=dtype)).all()
    assert (keyed_normal_(x, KEY, 3.0, 0.0) == 3).all()


def test_dropout_never_hides_a_non_finite_value(path):
    x = torch.tensor([torch.nan, torch.inf]).repeat(50)
    assert not keyed_dropout(x, 0.5, KEY).isfinite().any()


def test_dropouts_derivatives_have_its_mask_and_none_is_saved(device):
    x, rows = weights(5, 40).to(device).requires_grad_(), torch.arange(5, device=device) * 3
    saved = []

    def drop(x):
        return keyed_dropout(x, 0.4, KEY, rows=rows, col_offset=2)

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = drop(x)
    assert [tensor.numel() for tensor in saved] == [2, 5]
    mask = drop(torch.ones_like(x))
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], mask)
    assert torch.equal(torch.func.grad(lambda x: drop(x).sum())(x), mask)
    assert torch.equal(torch.func.jvp(drop, (x,), (torch.ones_like(x),))[1], mask)


def test_a_fill_is_a_write_that_autograd_sees():
    weight, x = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True)
    with pytest.raises(RuntimeError, match="no_grad"):
        keyed_uniform_(weight, KEY)
    loss = (weight * x).sum()
    with torch.no_grad():
        keyed_normal_(weight, KEY)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert torch.equal(keyed_normal_(torch.empty(4), KEY), weight)


def test_the_ops_pass_opcheck(device):
    ops, x = torch.ops.fewbits, weights(3, 10).to(device)
    place = KEY.words, torch.arange(3, device=device), 5
    torch.library.opcheck(ops.philox.default, (x[:, :4].long(), KEY.words))
    torch.library.opcheck(ops.dropout.default, (x.clone().requires_grad_(), 0.5, *place))
    torch.library.opcheck(ops.fill_uniform.default, (x, 0.0, 1.0, *place))
    torch.library.opcheck(ops.fill_normal.default, (x, 0.0, 1.0, -1.0, math.inf, *place))
    torch.library.opcheck(ops.encode.default, (x, "e2m1", KEY.words))
    torch.library.opcheck(ops.quantize.default, (x, "nvfp4", False, KEY.words))


def test_one_compiled_graph_serves_every_key(device):
    def everything(x, key):
        return sum(draw(x, key) for draw in DRAWS.values())

    torch.compiler.reset()
    compiled, x = torch.compile(everything, fullgraph=True), weights(3, 40).to(device)
    compiled(x, KEY)
    with torch.compiler.set_stance("fail_on_recompile"):
        for key in Key((1, 2)), Key((3, 4)):
            torch.testing.assert_close(compiled(x, key), everything(x, key))


def test_a_captured_graph_follows_a_key_on_its_gpu(gpu):
    x, key, graph = torch.ones(8, 64, device=gpu), Key((1, 2)).to(gpu), torch.cuda.CUDAGraph()
    with torch.cuda.device(gpu):
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(gpu)):
            out = keyed_dropout(x, 0.5, key)
        key.words.copy_(KEY.words)
        graph.replay()
    assert torch.equal(out.cpu(), keyed_dropout(x.cpu(), 0.5, KEY))


def test_keys_compare_by_value_and_load_safely():
    torch.save(KEY, file := io.BytesIO())
    file.seek(0)
    assert {torch.load(file, weights_only=True), Key(KEY.words + (1 << 32))} == {KEY}
    assert Key((0, 1)) != KEY
    assert repr(KEY) == "Key((0x243f6a88, 0x85a308d3))"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: Key((1, 1 << 32)), "two ints from 0"),
        (lambda x: Key(x), "int64 of shape"),
        (lambda x: keyed_dropout(x, 0.5, 7), "key must be a Key"),
        (lambda x: keyed_dropout(x, 0.5, KEY.to("meta")), "a key on meta"),
        (lambda x: keyed_dropout(x, math.nan, KEY), "p must be from 0 to 1"),
        (lambda x: keyed_dropout(x.double(), 0.5, KEY), "not torch.float64"),
        (lambda x: keyed_dropout(x, 0.5, KEY, rows=torch.arange(3)), r"rows must be .* \(2,\)"),
        (lambda x: keyed_uniform_(x, KEY, col_offset=-1), "start at -1"),
        (lambda x: keyed_uniform_(x, KEY, 1.0, 0.0), "low <= high"),
        (lambda x: keyed_uniform_(x, KEY, -3e38, 3e38), "too large for float32"),
        (lambda x: keyed_uniform_(x.bfloat16(), KEY, 1.001, 1.002), "has no number"),
        (lambda x: keyed_normal_(x, KEY, std=-1.0), "std of 0 or more"),
        (lambda x: keyed_normal_(x, KEY, 0.0, 0.02, 1.0, 2.0), r"probability below 2\^-80"),
        (lambda x: philox4x32(x, KEY), "counter must be int64"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(call, message):
    x = torch.ones(2, 4)
    with pytest.raises((TypeError, ValueError), match=message):
        call(x)
    assert (x == 1).all()
