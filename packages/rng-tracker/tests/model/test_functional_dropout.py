import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st
from test_model_dropout import CHECKPOINTS, direct, keyed, masks, rerun
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from fewbits.rng_tracker import _internals, dropout_step, initialize_model_parallel, key_dropout


class Calls(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(children)

    def forward(self, *inputs):
        return self.function(*inputs)


def calling(function, **options):
    module = Calls(function)
    assert key_dropout(module, 1, functional=True, **options) == {}
    return module


@pytest.fixture(autouse=True)
def no_mode_is_left():
    yield
    assert not _internals.function_modes()


@pytest.mark.parametrize(
    "function",
    [
        F.dropout,
        lambda x: (F.dropout(x, 0.5, True, True), x)[1],
        lambda x: torch.dropout(x, 0.5, train=True),
        lambda x: (torch.dropout_(x, 0.5, True), x)[1],
    ],
)
def test_a_function_draws_the_mask_of_a_keyed_module_of_that_name(function, device):
    found = masks(calling(function), [4, 9], 3, 32, device=device)
    assert torch.equal(found, masks(keyed(), [4, 9], 3, 32))


def test_a_call_belongs_to_the_innermost_module():
    inner, left = Calls(F.dropout), nn.Dropout()
    outer = Calls(lambda x: torch.stack([F.dropout(x), inner(x), left(x)]), inner=inner, left=left)
    assert key_dropout(outer, 1, functional=True, skip="parts.left") == {"parts.left": "is skipped"}
    first, second = masks(outer, [0], 64), masks(outer, [0], 64)
    assert torch.equal(first[0], masks(keyed(), [0], 64))
    assert torch.equal(first[1], masks(keyed(names={"": "parts.inner"}), [0], 64))
    assert not torch.equal(first[2], second[2])


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, nn.parallel.DistributedDataParallel])
def test_a_wrapper_changes_no_mask(wrap):
    initialize_model_parallel()
    model = wrap(Calls(F.dropout, unused=nn.Linear(1, 1)))
    assert key_dropout(model, 1, functional=True) == {}
    assert torch.equal(masks(model, [3], 64), masks(keyed(), [3], 64))


def test_only_dropout_that_is_on_needs_a_step():
    x = torch.ones(1, 2, 4)
    assert calling(partial(F.dropout, training=False))(x) is x
    assert calling(partial(F.dropout, p=0.0))(x) is x
    assert torch.equal(calling(F.scaled_dot_product_attention)(x, x, x), x)
    with pytest.raises(RuntimeError, match="outside a step"):
        calling(F.dropout)(x)


def test_flattened_tokens_get_the_masks_that_they_had_in_their_samples():
    def drop(x):
        return F.dropout(x.flatten(0, 1)).view(x.shape)

    assert torch.equal(
        masks(calling(drop, flattened="*"), [4, 9], 3, 32), masks(keyed(), [4, 9], 3, 32)
    )
    with pytest.raises(ValueError, match="in its flattened or its skip"):
        masks(calling(drop), [4, 9], 3, 32)


def with_gradients(function, *inputs):
    with dropout_step(0, [5, 2]):
        output = function(*inputs)
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    return output, torch.autograd.grad(output.sin().sum(), wanted)


@settings(max_examples=30)
@given(
    st.sampled_from([None, "causal", "bool", "float"]),
    st.integers(1, 5),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([None, 0.3]),
    st.sampled_from([1, 100, 2**24]),
)
def test_fused_attention_is_torchs_with_the_mask_of_eager_attention(
    kind, length, key_heads, scale, at_once
):
    shapes = (2, 4, length, 8), (2, key_heads, 6, 8), (2, key_heads, 6, 3)
    q, k, v = (torch.randn(shape, requires_grad=True) for shape in shapes)
    mask = {"bool": torch.rand(length, 6) > 0.3, "float": torch.randn(2, 1, 1, 6).requires_grad_()}
    mask["bool"][0] = False
    options = {"is_causal": kind == "causal", "scale": scale, "enable_gqa": True}

    def eager(q, k, v, mask):
        identity = torch.eye(6).expand(2, key_heads, 6, 6)  # gives torch's own weights
        weights = F.scaled_dot_product_attention(q, k, identity, mask, **options)
        return F.dropout(weights, 0.4) @ v.repeat_interleave(4 // key_heads, 1)

    fused = partial(F.scaled_dot_product_attention, dropout_p=0.4, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fewbits.rng_tracker._model.attention._WEIGHTS_AT_ONCE", at_once)
        found = [with_gradients(calling(f), q, k, v, mask.get(kind)) for f in (fused, eager)]
    torch.testing.assert_close(*found)


def test_long_attention_keeps_no_weights_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr("fewbits.rng_tracker._model.attention._WEIGHTS_AT_ONCE", 1024)
    x, saved = torch.randn(1, 1, 64, 4, requires_grad=True), []
    hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
    with hooks, dropout_step(0, [0]):
        calling(partial(F.scaled_dot_product_attention, dropout_p=0.1))(x, x, x)
    assert max(t.numel() for t in saved) == x.numel()


def test_attention_under_autocast_has_torchs_dtype():
    x, attention = torch.randn(1, 2, 3, 8), partial(F.scaled_dot_product_attention, dropout_p=1e-9)
    with torch.autocast("cpu"), dropout_step(0, [0]):
        torch.testing.assert_close(calling(attention)(x, x, x), attention(x, x, x))


@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_attention_layer_ignores_the_batch_split(batch_first):
    layer, dim = nn.MultiheadAttention(8, 2, 0.5, batch_first=batch_first), int(not batch_first)
    assert key_dropout(layer, 1, functional=True) == {}
    x = torch.randn(3, 3, 8)
    with dropout_step(0, [0, 1, 2]):
        whole, weights = layer(x, x, x, average_attn_weights=False)
    assert 0.2 < (weights == 0).float().mean() < 0.8
    part = x.narrow(dim, 1, 2)
    for need_weights in False, True:
        with dropout_step(0, [1, 2]):
            found = layer(part, part, part, need_weights=need_weights)[0]
        torch.testing.assert_close(found, whole.narrow(dim, 1, 2))


def block(x):
    x = F.dropout(x).sin()
    return x + F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)


def gradient(call, *, of_module):
    inner = Calls(block)
    outer = Calls(lambda x: block(call(inner if of_module else block, block(x))), inner=inner)
    key_dropout(outer, 1, functional=True)
    x = torch.linspace(1, 2, 64).view(2, 4, 8).requires_grad_()
    with dropout_step(0, [0, 1]):
        y = outer(x)
    y.sum().backward()
    return x.grad


@pytest.mark.parametrize("of_module", [False, True], ids=["a function", "a module"])
@pytest.mark.parametrize("call", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_checkpointing_repeats_the_masks(call, of_module):
    torch.testing.assert_close(*(gradient(each, of_module=of_module) for each in (call, direct)))


def test_unknown_checkpointing_works_for_a_module_and_is_refused_for_a_function():
    torch.testing.assert_close(*(gradient(each, of_module=True) for each in (rerun, direct)))
    with pytest.raises(RuntimeError, match=r"inside an autograd\.Function"):
        gradient(rerun, of_module=False)


def test_a_compiled_model_gets_the_eager_masks():
    inner = Calls(block)
    model = Calls(lambda x: F.dropout(inner(x + 1)).cos(), inner=inner)
    key_dropout(model, 1, functional=True)
    compiled = torch.compile(model, backend="aot_eager")
    for step in range(2):
        torch.testing.assert_close(*(masks(m, [0, 1], 3, 8, step=step) for m in (compiled, model)))


def test_copies_stay_keyed_and_keying_again_replaces_the_keys():
    module, expected = calling(F.dropout), masks(keyed(), [3], 64)
    for twin in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert torch.equal(masks(twin, [3], 64), expected)
    key_dropout(module, 2, functional=True)
    assert torch.equal(masks(module, [3], 64), masks(keyed(2), [3], 64))
    key_dropout(module, 2)
    assert not torch.equal(module(torch.ones(64)), module(torch.ones(64)))


def test_an_interrupt_leaves_torchs_functions_alone():
    def interrupt(x):
        raise KeyboardInterrupt

    module = calling(interrupt)
    with pytest.raises(KeyboardInterrupt):
        module(1)
    assert not F.dropout(torch.ones(64)).all()
    module.function = F.dropout
    assert torch.equal(masks(module, [3], 64), masks(keyed(), [3], 64))


class Layers(nn.Module):
    def __init__(self, layerdrop):
        super().__init__()
        self.dropout, self.layerdrop = 0.1, layerdrop

    def forward(self, x):
        return x if torch.rand(()) < self.layerdrop else F.dropout(x, self.dropout)


class Channels(nn.Module):
    def forward(self, x):
        return F.dropout2d(x, 0.1)


class OtherKernel(nn.Module):
    def forward(self, x):
        return self.flash_attention(x, x, x, dropout_p=0.1)


def test_what_stays_out_of_reach_is_reported():
    unreached = [
        Layers(0.1),
        Channels(),
        OtherKernel(),
        nn.Dropout2d(),
        nn.GRU(4, 4, 2, dropout=0.1),
    ]
    model = nn.Sequential(*unreached, Layers(0.0), nn.TransformerEncoderLayer(4, 2, 4))
    with pytest.warns(UserWarning, match="5 module"):
        assert list(key_dropout(model, 1, functional=True)) == list("01234")
