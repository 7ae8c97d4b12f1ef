"""cast_outputs, and audit's prediction of the errors that it cures. Real passes are the oracle."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from models import COPIERS, assert_same
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

from fewbits.dtype_guard import DTypeInvariantTensor, audit, guard

BF16, FP16 = torch.bfloat16, torch.float16
X = torch.linspace(-1, 1, 32).view(2, 4, 4).bfloat16()


class Scale(nn.Module):
    """Promotes its input, as Llama's norm does."""

    def __init__(self, wrap=torch.clone):
        super().__init__()
        self.weight = nn.Parameter(wrap(torch.full((4,), 1.003)))

    def forward(self, x):
        return self.weight * x


class CastsBack(Scale):
    def forward(self, x):
        return super().forward(x).type_as(x)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return F.linear(x, self.weight)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2)

    def forward(self, x):
        return self.attention(x, key=x, value=x)[0]


class ParentCastsBack(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.activation = Scale(), nn.ReLU()

    def forward(self, x):
        return self.activation(self.scale(x)).type_as(x)


def between_linears(middle):
    return nn.Sequential(nn.Linear(4, 4), middle, nn.Linear(4, 4))


def fails(model, x):
    try:
        model(x)
    except RuntimeError as error:
        if "type" not in str(error).lower():
            raise
        return True
    return False


LAYERS = {
    "scale": Scale,
    "casts-back": CastsBack,
    "parent-casts-back": ParentCastsBack,
    "router": Router,
    "attention": SelfAttention,
    "linear": lambda: nn.Linear(4, 4),
    "parametrized": lambda: weight_norm(nn.Linear(4, 4)),
    "convolution": lambda: nn.Conv1d(4, 4, 1),
    "layer-norm": lambda: nn.LayerNorm(4),
    "group-norm": lambda: nn.GroupNorm(2, 4),
    "batch-norm": lambda: nn.BatchNorm1d(4),
    "prelu": nn.PReLU,
    "mlp": lambda: nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4)),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_audit_predicts_the_error_and_its_cure_works(layer, device):
    model, x = guard(between_linears(LAYERS[layer]()), "1").to(device, BF16), X.to(device)
    findings = [finding for finding in audit(model) if finding.problem == "mixed"]
    assert bool(findings) == fails(model, x)
    assert all("cast_outputs=True" in finding.detail for finding in findings)

    guard(model, cast_outputs=True)
    assert audit(model) == []
    model(x).sum().backward()
    assert {parameter.grad.dtype for parameter in model[1].parameters()} == {torch.float32}


def test_the_module_computes_with_its_full_precision():
    scale, linear = Scale(), nn.Linear(4, 4)
    expected = scale(X).bfloat16(), linear(X.float()).bfloat16()
    for module, result in zip((scale, linear), expected, strict=True):
        assert_same(guard(module, type(module), cast_outputs=True).to(BF16)(X), result)
        for dtype in FP16, torch.float32, torch.float64:
            assert module(X.to(dtype)).dtype == dtype


def test_an_embedding_answers_in_the_dtype_of_the_last_cast_and_so_does_its_tie():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False))
    model[2].weight = model[0].weight
    guard(model, "2").to(BF16)
    assert [finding.name for finding in audit(model)] == ["0.weight", "2.weight"]
    guard(model, "2", cast_outputs=True)
    for dtype in BF16, FP16, torch.float32:
        assert model.to(dtype)(torch.tensor([3])).dtype == dtype


def test_a_half_guarded_layer_is_reported_until_all_of_it_is_guarded():
    model = guard(between_linears(nn.Linear(4, 4)), "1.weight", cast_outputs=True).to(BF16)
    assert fails(model, X)
    assert "guard all of that" in audit(model)[0].detail
    guard(model.float(), "1").to(BF16)
    assert audit(model) == []
    assert model(X).dtype == BF16


def test_without_a_floating_input_angles_are_not_rounded():
    class Angles(nn.Module):
        def __init__(self):
            super().__init__()
            self.inv_freq = nn.Buffer(torch.tensor([0.7, 0.07]))

        def forward(self, length):
            return torch.arange(length)[:, None] * self.inv_freq

    model = guard(between_linears(Angles()), Angles, cast_outputs=True).to(BF16)
    assert_same(model[1](999), Angles()(999))


def test_only_floating_outputs_are_cast_and_other_containers_stay_the_same_objects():
    class Several(Scale):
        def forward(self, counts, *, x, notes):
            return {"pair": (self.weight, counts), "none": None, "notes": notes}

    module, notes = guard(Several(DTypeInvariantTensor), cast_outputs=True), []
    result = module(torch.tensor([2**40 + 1]), x=X, notes=notes)
    assert [tensor.dtype for tensor in result["pair"]] == [BF16, torch.int64]
    assert result["notes"] is notes


def test_modules_that_were_not_named_keep_their_outputs():
    model = guard(nn.Sequential(Scale(), Scale()), "0")
    guard(model, "1", cast_outputs=True)
    assert [layer(X).dtype for layer in model] == [torch.float32, BF16]


def test_threads_with_inputs_of_different_dtypes():
    both_inside = threading.Barrier(2, timeout=60)

    class Waiting(Router):
        def forward(self, x):
            both_inside.wait()
            return super().forward(x)

    module = guard(Waiting(), "weight", cast_outputs=True)
    with ThreadPoolExecutor(2) as pool:
        assert [y.dtype for y in pool.map(module, [X, X.half()])] == [BF16, FP16]


def mixed_model():
    model = between_linears(nn.Sequential(Scale(), nn.LayerNorm(4), Router()))
    return guard(model, Scale, nn.LayerNorm, Router, cast_outputs=True).to(BF16)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_casts_too(copier):
    model = mixed_model()
    assert_same(copier(model)(X), model(X))


def test_a_shallow_copy_gets_hooks_of_its_own():
    original = guard(Scale(), "weight")
    assert guard(copy.copy(original), cast_outputs=True)(X).dtype == BF16
    assert original(X).dtype == torch.float32


def test_it_compiles_as_one_graph_under_checkpointing():
    model = mixed_model()

    def run(x):
        return checkpoint(model, x, use_reentrant=False)

    assert_same(torch.compile(run, fullgraph=True, backend="eager")(X), model(X))


def test_audits_trial_leaves_no_trace():
    class Caching(Scale):
        def forward(self, x):
            self.last = x
            self.seen.append(x)
            self.calls += 1
            return F.dropout(super().forward(x))

    model = guard(between_linears(Caching()), Caching).to(BF16)
    model[1].seen, model[1].calls, state = [], torch.tensor(0), torch.get_rng_state()
    model[1].register_forward_pre_hook(lambda *_: pytest.fail("a hook was called"))
    assert [finding.problem for finding in audit(model)] == ["mixed"]
    assert (model[1].seen, model[1].calls, hasattr(model[1], "last")) == ([], 0, False)
    assert torch.equal(torch.get_rng_state(), state)
