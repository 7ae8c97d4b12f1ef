import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fewbits.rng_tracker import checkpoint, dropout_step, key_dropout


def keyed(seed=1, **options):
    module = nn.Dropout(0.5)
    assert key_dropout(module, seed, **options) == {}
    return module


def masks(module, samples, *shape, step=0, device="cpu"):
    with dropout_step(step, samples):
        return module(torch.ones(len(samples), *shape, device=device)).cpu()


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 2**63 - 1), min_size=2, max_size=5, unique=True),
    st.lists(st.integers(1, 5), max_size=3),
)
def test_a_samples_mask_ignores_its_batch_and_its_padding(device, ids, shape):
    together = masks(keyed(), ids, *(size + 2 for size in shape))
    corner = tuple(slice(size) for size in shape)
    for index, sample in enumerate(ids):
        assert torch.equal(
            masks(keyed(), [sample], *shape, device=device)[0], together[index][corner]
        )


def test_no_row_repeats_across_seeds_modules_steps_calls_samples_or_positions():
    rows = []
    for seed in 1, 2:
        model = nn.ModuleList([nn.Dropout(0.5), nn.Dropout(0.5)])
        key_dropout(model, seed)
        for step in 0, 1:
            with dropout_step(step, range(3)):
                rows += [module(torch.ones(3, 3, 3, 64)) for module in [*model, *model]]
    rows = torch.stack(rows).view(-1, 64)
    assert len(rows.unique(dim=0)) == len(rows)
    assert abs(rows.mean() - 1) < 4 / rows.numel() ** 0.5


def test_sequence_first_and_declared_shards_get_the_same_masks():
    whole = masks(keyed(), [4, 9], 6, 32)
    with dropout_step(0, torch.tensor([4, 9])):
        assert torch.equal(keyed(batch_dim=1)(torch.ones(6, 2, 32)).transpose(0, 1), whole)
    assert torch.equal(masks(keyed(sharded={"*": {1: 1, -1: 3}}), [4, 9], 3, 8), whole[:, 3:, 24:])


def test_torchs_sequence_first_layers_are_recognised():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5)
    layer.self_attn.dropout = 0.0
    key_dropout(layer, 1)
    x = torch.randn(2, 2, 8)
    with dropout_step(0, [0, 1]):
        both = layer(x)
    with dropout_step(0, [1]):
        torch.testing.assert_close(layer(x[:, 1:]), both[:, 1:])


def direct(function, x):
    return function(x)


reentrant = partial(torch.utils.checkpoint.checkpoint, use_reentrant=True)
non_reentrant = partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
CHECKPOINTS = {
    "reentrant": reentrant,
    "non-reentrant": non_reentrant,
    "ours": lambda function, x: checkpoint(function, None, x),
    "nested": lambda function, x: non_reentrant(partial(non_reentrant, function), x),
    "nested reentrant": lambda function, x: reentrant(partial(reentrant, function), x),
    "mixed": lambda function, x: reentrant(partial(non_reentrant, function), x),
}


class Rerun(torch.autograd.Function):
    """Checkpointing of which nothing is known but that it rewinds the generator."""

    @staticmethod
    def forward(context, function, x, rewinds=True):
        context.kept = function, x, torch.get_rng_state() if rewinds else None
        return function(x)

    @staticmethod
    def backward(context, grad):
        function, x, state = context.kept
        with torch.random.fork_rng([]), torch.enable_grad():
            if state is not None:
                torch.set_rng_state(state)
            y = function(x := x.detach().requires_grad_())
        return None, *torch.autograd.grad(y, x, grad), None


def rerun(function, x, rewinds=True):
    return Rerun.apply(function, x, rewinds)


def gradients(call, device, *, reseed=False):
    """One module, called six times in each of three microbatches, all before any backward pass."""
    module = keyed()
    x = torch.linspace(1, 2, 128, device=device).view(2, 64).requires_grad_()

    def block(x):
        return (x + module(x).sin() + module(x.detach())).sin()

    losses = []
    for batch in range(3):
        if reseed:
            torch.manual_seed(0)
        with dropout_step(7, [2 * batch, 2 * batch + 1]):
            losses.append(call(block, call(block, block(x))).sum())
    found = []
    for index in 1, 0, 2, 0:
        x.grad = None
        with dropout_step(8, [0, 1]):  # A later step must not leak in.
            losses[index].backward(retain_graph=True)
        found.append(x.grad)
    return found


@pytest.mark.parametrize("reseed", [False, True])
@pytest.mark.parametrize("call", [*CHECKPOINTS.values(), rerun], ids=[*CHECKPOINTS, "unknown"])
def test_recomputation_after_the_step_has_ended_finds_its_masks(device, call, reseed):
    expected = gradients(direct, device)
    torch.testing.assert_close(gradients(call, device, reseed=reseed), expected)
    assert not torch.allclose(expected[0], expected[1])


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def gradient_beside_another_thread(call):
    """The other thread draws just after the checkpoint has saved the generator that they share."""
    module, x = keyed(), torch.linspace(1, 2, 64).view(1, 64).requires_grad_()
    first_pass = threading.Lock()

    def block(x):
        if first_pass.acquire(blocking=False):
            in_another_thread(lambda: masks(lambda x: module(module(x)), [9], 64))
        return (x + module(x).sin() + module(x.cos())).sin()

    with dropout_step(0, [0]):
        y = call(block, x).sum()
    y.backward()
    return x.grad


@pytest.mark.parametrize("call", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_another_threads_calls_are_not_taken_for_the_recomputed_ones(call):
    torch.testing.assert_close(*map(gradient_beside_another_thread, (call, direct)))


@pytest.mark.parametrize("call", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_threads_that_checkpoint_at_once_get_the_plain_gradients(call):
    expected = gradients(direct, "cpu")
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: gradients(call, "cpu"), range(4)):
            torch.testing.assert_close(found, expected)


def test_unknown_checkpointing_beside_another_thread_is_an_error():
    with pytest.raises(RuntimeError, match="several threads run steps"):
        gradient_beside_another_thread(rerun)


@pytest.mark.parametrize("call", [reentrant, non_reentrant])
def test_torchs_checkpoint_need_not_rewind_the_generator(call):
    forgetful = partial(call, preserve_rng_state=False)
    torch.testing.assert_close(gradients(forgetful, "cpu"), gradients(direct, "cpu"))


def test_a_recomputation_that_cannot_be_identified_is_an_error():
    module, x = keyed(), torch.ones(1, 8, requires_grad=True)
    with dropout_step(0, [0]):
        forgetful = rerun(module, x, rewinds=False)
        torch.manual_seed(123)
        first = rerun(module, x)
        torch.manual_seed(123)
        rerun(module, x)
    with pytest.raises(RuntimeError, match="preserve_rng_state=True"):
        forgetful.sum().backward()
    with pytest.raises(RuntimeError, match="Do not reseed"):
        first.sum().backward()


def test_a_compiled_model_gets_the_eager_masks():
    module = keyed()

    def block(x):
        return module(x) + 2 * module(x)

    compiled = torch.compile(lambda x: non_reentrant(block, x), backend="aot_eager")
    for step in range(3):
        x = torch.ones(2, 32, requires_grad=True)
        with dropout_step(step, [0, 1]):
            y = compiled(x)
        y.sum().backward()
        assert torch.equal(y, masks(block, [0, 1], 32, step=step))
        assert torch.equal(x.grad, y)


def test_modules_keep_their_hooks_modes_and_copies():
    module, seen = nn.Dropout(0.5, inplace=True), []
    handle = module.register_forward_hook(lambda *_: seen.append(True))
    key_dropout(module, 1)
    x = torch.ones(1, 32)
    with dropout_step(0, [3]):
        module(x)
    assert seen
    assert torch.equal(x, masks(keyed(), [3], 32))
    handle.remove()
    for twin in copy.deepcopy(keyed()), pickle.loads(pickle.dumps(keyed())):
        assert torch.equal(masks(twin, [3], 32), x)
    assert module.eval()(x) is x


class Functional(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.1, self.training)


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=self.drop.p)


def test_dropout_out_of_reach_is_reported():
    model = nn.ModuleDict(
        {
            "channels": nn.Dropout2d(0.1),
            "attention": nn.MultiheadAttention(4, 2, dropout=0.1),
            "recurrent": nn.LSTM(4, 4, 2, dropout=0.1),
            "functional": Functional(),
            "fused": Fused(),
            "left": nn.Dropout(0.1),
            "reached": nn.Dropout(0.1),
            "harmless": nn.MultiheadAttention(4, 2),
        }
    )
    with pytest.warns(UserWarning, match="5 module.*still depends on the layout"):
        unreached = key_dropout(model, 1, skip=["left"])
    assert unreached.keys() == set(model) - {"reached", "harmless"}
    assert type(model["left"]) is nn.Dropout


def test_calls_that_would_repeat_or_misplace_a_mask_are_errors():
    with pytest.raises(RuntimeError, match="outside a step"):
        keyed()(torch.ones(2, 4))
    with pytest.raises(ValueError, match="the step's 3 samples"), dropout_step(0, range(3)):
        keyed()(torch.ones(6, 4))
    with pytest.raises(ValueError, match="id 5 is given to several"):
        masks(keyed(), [5, 5], 4)
    with pytest.raises(TypeError, match="must be an integer"):
        masks(keyed(), torch.tensor([0.5]), 4)
    with pytest.raises(ValueError, match="not the batch's"):
        masks(keyed(sharded={"*": {0: 1}}), [0], 4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_a_trace_that_would_repeat_one_mask_is_refused():
    with pytest.raises(RuntimeError, match="cannot be traced"), dropout_step(0, [0]):
        torch.jit.trace(keyed(), torch.ones(1, 4))


def test_a_refusal_swaps_nothing():
    model = nn.Sequential(nn.Dropout(), nn.Dropout())
    for options in {"names": {"0": "1"}}, {"skip": ["x"]}, {"sharded": {"0": {1: -1}}}:
        with pytest.raises(ValueError, match="key_dropout: "):
            key_dropout(model, 1, **options)
    assert {type(module) for module in model} == {nn.Dropout}


def test_a_rate_of_zero_needs_no_step():
    module, x = keyed(), torch.ones(2, 4)
    module.p = 0
    assert module(x) is x


def test_a_model_is_searched_for_tensor_parallelism_once_for_all_its_modules(monkeypatch):
    searched, model = [], nn.Sequential(nn.Dropout(), nn.Dropout())
    monkeypatch.setattr("fewbits.rng_tracker._model.sites.is_tensor_parallel", searched.append)
    key_dropout(model, 1)
    masks(model, [0], 4)
    assert searched == [model]
