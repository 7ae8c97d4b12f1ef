"""The native decoder against its reference, for each logit."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fewbits.kernels import Scheme, backend, quantize_blocks
from fewbits.kernels._check import compare
from fewbits.kernels._check.decoder import (
    VOCABULARY,
    RandomParts,
    empty_caches,
    run_in_pieces,
    tolerance,
)
from fewbits.kernels._decoder import (
    Batch,
    Cache,
    Decoder,
    Embed,
    Logits,
    Weight,
    bound,
    pages,
    watch,
)

pytestmark = pytest.mark.native
FP32 = torch.float32


@pytest.fixture
def native(path, request, runners, monkeypatch):
    """Counts native calls, and sends them to the build that is being tested."""
    name, isa = request.node.callspec.params["path"]
    if name in ("gpu", "emulated"):
        pytest.skip("the decoder runs only on CPUs")
    calls, launch = [], bound.launch

    def counted(module, *call):
        calls.append(None)
        launch(module, *call) if name == "installed" else runners(name).decode(isa, *call)

    monkeypatch.setattr(bound, "launch", counted)
    yield
    assert calls


def model(dtype=FP32, schemes=("nvfp4",), activations=None, sizes=(40, 24, 16, 2, 2)):
    with backend("reference"):
        return RandomParts(dtype, schemes, activations).model(*sizes)


def assert_agrees(ops, sequences, pieces, dtype=FP32, activations=None):
    with backend("reference"):
        expected = run_in_pieces(ops, dtype, sequences, pieces)
    actual = run_in_pieces(ops, dtype, sequences, pieces)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance(dtype, activations))
    assert expected.std() > 0.5


def test_the_commands_check_passes(native):
    assert not compare.faults_of(
        "decoder", [compare.Target(torch.device("cpu"))], every_combination=True
    )


@settings(max_examples=12)
@given(
    hidden=st.integers(8, 80),
    width=st.integers(1, 70),
    half=st.integers(1, 40),
    heads=st.integers(1, 3),
    group=st.integers(1, 7),
    sequences=st.integers(1, 4),
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=3),
    schemes=st.sampled_from([(None,), ("mxfp4", None), ("fp8-block", "nvfp4", "mxfp8")]),
)
def test_any_sizes(native, hidden, width, half, heads, group, sequences, lengths, schemes):
    ops = model(schemes=schemes, sizes=(hidden, width, 2 * half, heads, group))
    assert_agrees(ops, sequences, [(n, n // 2 + 1) for n in lengths] + [(1, 1)])


@pytest.mark.parametrize(
    ("sequences", "pieces"),
    [
        (1, [(1100, 1), (1, 1)]),
        (2, [(150, 80), (1, 1)]),
        (16, [(7, 1), (1, 1)]),
        (80, [(1, 1)] * 2),
    ],
    ids=["long", "chunks", "sixteen", "more sequences than a chunk"],
)
def test_many_tokens(native, sequences, pieces):
    assert_agrees(model(schemes=[None], sizes=(16, 8, 8, 2, 2)), sequences, pieces)


def test_a_head_of_many_rows_is_computed_in_parts(native):
    with backend("reference"):
        parts = RandomParts(FP32, ["nvfp4"], None)
        head = Logits(parts.norm(40), parts.weight(4133, 40, bias=True))
    assert_agrees([*model()[:-1], head], 2, [(3, 2)])


@pytest.mark.parametrize("activations", [None, "int8"])
def test_each_expert_and_each_run_of_the_embedding_has_its_global_scale(native, activations):
    def varied(weight, runs):
        scales = weight.matrix.global_scale * torch.linspace(0.7, 2, runs)
        return weight._replace(matrix=weight.matrix._replace(global_scale=scales))

    embed, experts, *rest = model(activations=activations, sizes=(64, 32, 16, 2, 2))
    experts = experts._replace(gate_up=varied(experts.gate_up, 14), down=varied(experts.down, 7))
    ops = [Embed(varied(embed.table, VOCABULARY)), experts, *rest]
    assert_agrees(ops, 2, [(30, 30), (1, 1)], activations=activations)


@pytest.mark.parametrize("activations", ["fp8", "nvfp4"])
def test_each_expert_and_each_projection_has_its_input_scale(native, activations):
    # Few roundings, so that none is tipped, and scales that saturate most inputs differently.
    def calibrated(weight, largest):
        scale = largest / 448 if activations == "fp8" else 448 * 6 / largest
        return weight._replace(activations=activations, input_scale=scale)

    embed, experts, attention, *_, logits = model(sizes=(64, 32, 16, 2, 2))
    experts = experts._replace(gate_up=calibrated(experts.gate_up, torch.linspace(0.3, 2, 7)))
    attention = attention._replace(
        key=calibrated(attention.key, torch.tensor(0.5)),
        value=calibrated(attention.value, torch.tensor(1.5)),
    )
    assert_agrees([embed, attention, experts, logits], 1, [(6, 6), (1, 1)])


def test_inputs_are_rounded_just_where_a_weight_asks(native):
    """With nothing before the head that could tip a rounding, the tolerance can be tight."""
    embed, _, attention, *_, logits = model(sizes=(64, 32, 16, 2, 2))
    silent = attention._replace(output=Weight(torch.zeros(64, 64)))
    results = []
    for activations in None, "int8":
        head = logits._replace(head=logits.head._replace(activations=activations))
        assert_agrees([embed, silent, head], 1, [(3, 3), (1, 1)])
        results.append(run_in_pieces([embed, silent, head], FP32, 1, [(3, 3)]))
    assert (results[0] - results[1]).abs().max() > 100 * tolerance(FP32, None)


def one_call(ops, tokens, past=0, caches=None, **changes):
    decoder = Decoder(ops, FP32)
    tokens = torch.tensor(tokens)
    caches = caches or empty_caches(decoder, len(tokens), 40)
    positions = torch.arange(past, past + tokens.shape[1])[None]
    batch = Batch(tokens, positions, None, past, tokens.shape[1], torch.logspace(0, -2, 8))
    return decoder.run(batch._replace(**changes), decoder.bind(caches))


@pytest.mark.parametrize("length", [1, 12])
def test_nan_spoils_its_own_sequence_and_no_other(native, length):
    ops = model(schemes=[None])
    clean = one_call(ops, [[1] * length, [2] * length])
    ops[0].table.matrix[1, 3] = torch.nan
    spoiled = one_call(ops, [[1] * length, [2] * length])
    assert spoiled[0].isnan().all()
    torch.testing.assert_close(spoiled[1], clean[1], rtol=0, atol=1e-5)


def test_large_scores_and_gates_do_not_overflow(native):
    embed, experts, attention, forward, *rest = model(schemes=[None])
    gate = forward.gate._replace(matrix=forward.gate.matrix * 200)
    ops = [embed, experts, attention._replace(scale=60.0), forward._replace(gate=gate), *rest]
    with backend("reference"):
        expected = run_in_pieces(ops, FP32, 1, [(20, 20), (1, 1)])
    torch.testing.assert_close(
        run_in_pieces(ops, FP32, 1, [(20, 20), (1, 1)]), expected, rtol=0, atol=2e-3
    )


def test_a_window_reads_a_cache_that_has_let_older_positions_go(native):
    ops = model()
    caches = empty_caches(Decoder(ops, FP32), 1, 40)
    one_call(ops, [list(range(30))], caches=caches)
    short = Cache(*(part[:, :, 10:31].clone() for part in caches[0][:2]), origin=10)
    assert torch.equal(
        one_call(ops, [[4]], 30, [short, caches[1]]), one_call(ops, [[4]], 30, caches)
    )
    with pytest.raises(ValueError, match="do not suit"):
        one_call(ops, [[4]], 29, [short, caches[1]])


@pytest.mark.parametrize("token", [-1, VOCABULARY])
def test_an_unknown_token_is_an_index_error(library, token):
    with pytest.raises(IndexError, match="token"):
        one_call(model(), [[1, token]])


@pytest.mark.parametrize(
    "changes",
    [
        {"past": 39},
        {"past": -1},
        {"keep": 3},
        {"keep": 0},
        {"mask": torch.ones(1, 1, dtype=torch.bool)},
        {"positions": torch.zeros(1, 2)},
        {"positions": torch.zeros(1, 1, dtype=torch.int64).expand(1, 2)},
        {"frequencies": torch.ones(7)},
    ],
    ids=str,
)
def test_a_batch_that_does_not_fit_is_refused(changes):
    with pytest.raises(ValueError, match="decoder"):
        one_call(model(), [[1, 2]], **changes)


def test_every_tensor_of_a_wrong_size_is_refused():
    def shortened(value):
        """Each way to take a row or a column from one tensor."""
        if isinstance(value, torch.Tensor):
            yield from (value.narrow(d, 0, n - 1).clone() for d, n in enumerate(value.shape))
        elif isinstance(value, tuple):
            for index, part in enumerate(value):
                for changed in shortened(part):
                    parts = [*value[:index], changed, *value[index + 1 :]]
                    yield value._make(parts) if hasattr(value, "_make") else tuple(parts)

    embed, *rest = model(schemes=["nvfp4", None])
    variants = list(shortened(tuple(rest)))
    assert len(variants) > 60
    for variant in variants:
        with pytest.raises(ValueError, match="must"):
            Decoder([embed, *variant], FP32)


def test_a_tensor_that_moves_or_is_freed_is_noticed():
    for change in torch.Tensor.share_memory_, lambda t: t.untyped_storage().resize_(0):
        packed, _ = quantize_blocks(torch.randn(VOCABULARY, 40), Scheme.parse("nvfp4"))
        decoder = Decoder([Embed(Weight(packed)), *model()[1:]], FP32)
        assert decoder.is_current()
        change(packed.scales)
        assert not decoder.is_current()


TEAMS = """
import torch
from fewbits.kernels._check.decoder import RandomParts, run_in_pieces
ops = RandomParts(torch.float32, ["nvfp4", None], "int8").model(64, 96, 16, 2, 2)
results = []
for threads in 1, 2, 7:
    torch.set_num_threads(threads)
    results.append(run_in_pieces(ops, torch.float32, 2, [(140, 1), (1, 1), (1, 1)]))
assert all(torch.equal(each, results[0]) for each in results)
"""


def test_a_team_that_is_smaller_than_asked_and_shares_one_core_gives_the_same_bits(library):
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    script = (pin if sys.platform == "linux" else "") + TEAMS
    environment = os.environ | {"OMP_THREAD_LIMIT": "3", "OMP_WAIT_POLICY": "passive"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=300)


def test_only_pages_that_weights_mostly_fill_are_made_huge():
    mb = 1 << 20
    spans = [(mb, 4 * mb), (5 * mb + 64, mb - 64), (8 * mb, mb), (11 * mb, 64)]
    assert pages.full_pages(spans) == [2 * mb, 4 * mb]


def test_huge_pages_change_no_address_or_value():
    weight = torch.arange(2 << 20)
    address = weight.data_ptr()
    pages.use_huge_pages([weight])
    assert weight.data_ptr() == address
    assert torch.equal(weight, torch.arange(2 << 20))


class Thing:
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda table, _: table.update(a=[]),  # equal, but another object
        lambda table, _: table.update(c=None),
        lambda table, _: table.pop("b"),
        lambda table, _: table.update(c=table.pop("b")),
        lambda _, thing: setattr(thing, "__class__", type("Other", (Thing,), {})),
        lambda _, thing: setattr(thing, "__dict__", {}),
    ],
)
def test_a_watch_notices(library, change):
    table, thing = {"a": [], "b": 1}, Thing()
    is_unchanged = watch([{n: n} for n in range(30)] + [table], [thing])
    table["b"] = 1
    assert is_unchanged()
    change(table, thing)
    assert not is_unchanged()


def test_a_watch_that_its_own_object_holds_is_collected(library):
    module = torch.nn.Identity()
    module.is_unchanged = watch([vars(module)], [module])
    alive = weakref.ref(module)
    del module
    gc.collect()
    assert alive() is None
