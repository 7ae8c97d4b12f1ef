import math
from functools import partial

import pytest
import torch
import torch.utils.checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st

from fewbits.rng_tracker import dropout, key, normal_, trunc_normal_, uniform_

KEY = key(1234, "w")
FILLS = [uniform_, normal_, trunc_normal_]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ARGUMENTS = st.tuples(st.integers(), st.text(max_size=4), st.lists(st.integers(), max_size=3))


@given(ARGUMENTS, ARGUMENTS)
def test_keys_are_equal_exactly_when_their_arguments_are(first, second):
    one, other, again = (key(seed, name, *ints) for seed, name, ints in (first, second, first))
    assert one == again
    assert (one == other) == (first == second)


def test_arguments_that_read_alike_give_different_keys():
    alike = [(1, "a"), (1, "a", 0), (1, "a0"), (1, "a", 0, 0), (1, "a", 1, 23), (1, "a", 12, 3)]
    alike += [(11, ""), (1, "1"), (1, "", 1), (-1, "a"), (2**64 - 1, "a"), (2**64 + 1, "a")]
    assert len({tuple(key(*arguments).words.tolist()) for arguments in alike}) == len(alike)


@pytest.mark.parametrize("arguments", [(1.0, "a"), (1, 2), (1, "a", 0.5), ("a", 1), (True, "a")])
def test_key_refuses_what_it_would_have_to_round(arguments):
    with pytest.raises(TypeError, match="key: "):
        key(*arguments)


@st.composite
def boxes(draw):
    shape = draw(st.lists(st.integers(1, 19), max_size=3))
    ends = [sorted(draw(st.tuples(*[st.integers(0, size)] * 2))) for size in shape]
    return shape, tuple(slice(*pair) for pair in ends)


@settings(max_examples=60)
@given(boxes(), st.sampled_from(FILLS), st.sampled_from(DTYPES))
def test_any_shard_is_bitwise_that_part_of_the_whole(device, box, fill, dtype):
    shape, where = box
    whole = fill(torch.empty(shape, dtype=dtype), KEY)
    canvas = torch.full(shape, 99, dtype=dtype, device=device)
    fill(canvas[where], KEY, global_shape=shape, offset=[part.start for part in where])
    expected = torch.full_like(whole, 99)
    expected[where] = whole[where]
    assert torch.equal(canvas.cpu(), expected)


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize(("shape", "dim"), [((8, 16), 0), ((8, 16), 1), ((7, 16), 0)])
def test_four_shards_make_up_the_whole_and_no_two_are_alike(device, fill, shape, dim):
    shards, offset = [], [0, 0]
    for piece in torch.empty(shape, device=device).chunk(4, dim):
        shards.append(fill(piece.clone(), KEY, global_shape=shape, offset=offset))
        offset[dim] += piece.shape[dim]
    assert torch.equal(torch.cat(shards, dim).cpu(), fill(torch.empty(shape), KEY))
    assert len({tuple(shard[0].tolist()) for shard in shards}) == 4


@pytest.mark.parametrize(
    ("ours", "torchs", "options"),
    [
        (uniform_, torch.nn.init.uniform_, {"a": -3.0, "b": 0.5}),
        (normal_, torch.nn.init.normal_, {"mean": 2.0, "std": 0.1}),
        (trunc_normal_, torch.nn.init.trunc_normal_, {"mean": 1.0, "std": 2.0}),
        (trunc_normal_, torch.nn.init.trunc_normal_, {"std": 0.5, "a": -0.1, "b": 1.0}),
    ],
)
def test_arguments_mean_what_they_do_in_torch(ours, torchs, options):
    n = 20_000
    first = ours(torch.nn.Parameter(torch.empty(n)), KEY, **options).detach().sort().values
    second = torchs(torch.empty(n), **options).sort().values
    distance = (torch.searchsorted(second, first) - torch.arange(n)).abs().max() / n
    assert distance < 1.95 * math.sqrt(2 / n)  # Kolmogorov-Smirnov at the 0.1% level


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ({"offset": (0, 0)}, "both global_shape and offset"),
        ({"global_shape": (4, 4)}, "both global_shape and offset"),
        ({"global_shape": (4, 4), "offset": (3, 0)}, "does not lie within"),
        ({"global_shape": (4, 4), "offset": (0,)}, "does not lie within"),
        ({"global_shape": (4, 4), "offset": (-1, 0)}, "at least 0"),
    ],
)
def test_a_misplaced_shard_is_left_alone(place, message):
    t = torch.zeros(2, 4)
    with pytest.raises(ValueError, match=message):
        normal_(t, KEY, **place)
    assert not t.any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_dropped_shard_is_bitwise_that_part_of_the_whole(device, dtype):
    x = torch.randn(4, 6, 37).to(dtype)
    rows = torch.arange(24, device=device).view(4, 6)
    part = dropout(x[1:3, 2:, 5:].to(device), 0.3, KEY, rows=rows[1:3, 2:], col_offset=5)
    assert torch.equal(part.cpu(), dropout(x, 0.3, KEY)[1:3, 2:, 5:])


def test_dropout_saves_no_mask_and_needs_no_state_to_be_recomputed(device):
    x = torch.ones(64, 64, device=device, requires_grad=True)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        y = dropout(x, 0.5, KEY)
    assert sum(sizes) <= 2
    again = partial(
        torch.utils.checkpoint.checkpoint, use_reentrant=False, preserve_rng_state=False
    )
    again(lambda x: dropout(x, 0.5, KEY).square(), x).sum().backward()
    assert torch.equal(x.grad, 4 * y)


def test_dropout_compiles_once_for_all_keys(device):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(lambda x, k: dropout(x, 0.5, k), fullgraph=True, backend=counting)
    x = torch.ones(8, 32, device=device, requires_grad=True)
    for step in range(4):
        y = compiled(x, key(0, "drop", step))
        assert torch.equal(y, dropout(x, 0.5, key(0, "drop", step)))
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert len(graphs) == 1
