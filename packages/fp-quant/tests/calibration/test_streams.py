"""Each layer is fitted to its quantized inputs, and makes up for the layers before it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models import packed_bytes
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fewbits.fp_quant import dequantize_model, quantize, quantize_model
from fewbits.fp_quant._calibration import gptq, passes, solver, streams
from fewbits.fp_quant._calibration.hessians import Hessian

WIDTH = 32


class Block(nn.Module):
    """Its layers are declared in the opposite order to that of their calls."""

    def __init__(self, join):
        super().__init__()
        self.join = join
        self.down, self.up, self.gate = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.join(x, self.down(F.silu(self.gate(x)) * self.up(x)))


# How a block ends, and whether only the sum of its input and its last layer's output matters.
JOINS = {
    "residual": (lambda x, y: x + y, True),
    "into the output": (lambda x, y: y.add_(x), True),
    "into the input": (lambda x, y: x.add_(y), True),
    "dropout and a view": (lambda x, y: F.dropout(y, training=False).view(x.shape) + x, True),
    "two additions": (lambda x, y: y + x / 2 + x / 2, True),
    "none": (lambda x, y: y, False),
    "scaled": (lambda x, y: x + y / 2, False),
    "alpha": (lambda x, y: torch.add(x, y, alpha=0.5), False),
    "doubled": (lambda x, y: y + y, False),
    "used again": (lambda x, y: (x + y) * y.sigmoid(), False),
    "tokens swapped": (lambda x, y: x + y.transpose(0, 1), False),
}


def stack(join="residual", depth=2):
    return nn.Sequential(*(Block(JOINS[join][0]) for _ in range(depth)))


def calibrated(dense, inputs, scheme="nvfp4"):
    model = copy.deepcopy(dense)
    assert not quantize_model(model, scheme, calibration=inputs, progress=False).uncalibrated
    return model


def all_bytes(model):
    return [packed_bytes(p) for p in model.parameters() if p.ndim > 1]


@torch.no_grad()
def inputs_of(layer, model, inputs):
    rows = []
    with layer.register_forward_pre_hook(lambda _, args: rows.append(args[0].double())):
        for x in inputs:
            model(x.clone())
    return torch.cat(rows).flatten(0, -2)


@pytest.fixture
def hessians(monkeypatch):
    found, apply = {}, gptq._apply

    def spy(hessian, *args):
        found.update({reader.name: hessian for reader in hessian.readers})
        return apply(hessian, *args)

    monkeypatch.setattr(gptq, "_apply", spy)
    return found


@pytest.mark.parametrize("join", JOINS)
def test_the_sums_are_those_of_the_finished_model_beside_the_original(join, hessians, monkeypatch):
    monkeypatch.setattr(streams, "_ORDINARY", 100)
    dense, inputs = stack(join), torch.randn(2, 9, 9, WIDTH).unbind()
    model = dequantize_model(calibrated(dense, inputs))
    assert [reader.name for reader in hessians["1.up.weight"].readers] == [
        "1.gate.weight",
        "1.up.weight",
    ]
    for path in "0.down", "1.gate", "1.up", "1.down":
        a, b = (inputs_of(m.get_submodule(path), m, inputs) for m in (dense, model))
        lacking = (a - b) @ dense.get_submodule(path).weight.double().T
        if path == "1.down" and JOINS[join][1]:
            lacking += inputs_of(dense[1], dense, inputs) - inputs_of(model[1], model, inputs)
        hessian = hessians[name := f"{path}.weight"]
        for found, expected in (hessian.matrix, b.T @ b), (hessian.shortfalls[name], b.T @ lacking):
            assert (found - expected).abs().max() < 1e-3 * expected.abs().max()


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_output_layer_makes_up_for_the_blocks_unless_it_is_looked_up_too(is_tied, hessians):
    class Model(nn.ModuleDict):
        def forward(self, tokens):
            return self.lm_head(self.blocks(self.embed(tokens)))

    layers = {"embed": nn.Embedding(50, WIDTH), "blocks": stack(), "lm_head": nn.Linear(WIDTH, 50)}
    dense, inputs = Model(layers), torch.randint(50, (2, 40)).unbind()
    if is_tied:
        dense.lm_head.weight = dense.embed.weight
    model = dequantize_model(calibrated(dense, inputs, {"lm_head": "mxfp6", "*": "nvfp4"}))
    a, b = (inputs_of(m.lm_head, m, inputs) for m in (dense, model))
    if is_tied:
        assert hessians["embed.weight"].shortfalls is None
        pairs = [(hessians["embed.weight"].matrix, a.T @ a)]
    else:
        hessian, lacking = hessians["lm_head.weight"], (a - b) @ dense.lm_head.weight.double().T
        pairs = [(hessian.matrix, b.T @ b), (hessian.shortfalls["lm_head.weight"], b.T @ lacking)]
    for found, expected in pairs:
        assert (found - expected).abs().max() < 1e-3 * expected.abs().max()


@torch.no_grad()
def test_a_massive_token_counts_less_where_it_is_written_and_more_where_it_is_read(hessians):
    dense, x = stack(depth=1), F.normalize(torch.randn(99, WIDTH))
    x[0] *= 18
    dense[0].gate.weight[:], dense[0].gate.bias[:], dense[0].down.weight[:] = 0, 1e-3, 0
    dense[0].down.bias[:] = dense[0].up.bias[:] = 0
    dense[0].up.weight[:] = torch.eye(WIDTH)
    model = dequantize_model(calibrated(dense, [x]))
    for path, factor in ("0.up", 9**0.5), ("0.down", 9**-0.65):
        rows = inputs_of(model.get_submodule(path), model, [x]).float()
        rows[0] *= factor
        error = hessians[f"{path}.weight"].matrix - rows.T @ rows
        assert error.abs().max() < 1e-3 * rows[0].square().max()


def test_the_solver_aims_at_the_damped_least_squares_weights():
    weight, x, shortfall = torch.randn(6, 40), torch.randn(200, 40), torch.randn(40, 6) * 30
    hessian = Hessian([], x.T @ x, len(x), 0.0, {"w": shortfall})
    energy = hessian.matrix.diag().double()
    damped = hessian.matrix + (0.01 * energy + 2.89 * energy.median()).diag()  # 48 padded columns
    target = weight + torch.linalg.solve(damped, shortfall.double()).T.float()
    found, expected = quantize(weight, "nvfp4"), quantize(weight, "nvfp4")
    solver.refine([weight], [found.packed], hessian, True, ["w"])
    solver.refine([target], [expected.packed], hessian._replace(shortfalls=None), True)
    assert packed_bytes(found) == packed_bytes(expected)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
@torch.no_grad()
def test_a_deep_model_is_closer_on_other_inputs_than_with_symmetric_gptq(scheme, monkeypatch):
    dense, x = stack(depth=6), torch.randn(1500, 3) @ torch.randn(3, WIDTH)
    models = [calibrated(dense, x[:1000].split(500), scheme)]
    monkeypatch.setattr(passes, "blocks_of", lambda model: {})
    models.append(calibrated(dense, [x[:1000]], scheme))
    asymmetric, symmetric = ((m(x[1000:]) - dense(x[1000:])).norm() for m in models)
    assert asymmetric < 0.85 * symmetric


@pytest.mark.parametrize("room", [0, 30_000])
def test_keeping_activations_saves_work_and_changes_no_byte(room, monkeypatch):
    dense, inputs, results = stack(), torch.randn(3, 40, WIDTH).unbind(), []
    for kept in streams.KEPT_BYTES, room:
        monkeypatch.setattr(streams, "KEPT_BYTES", kept)
        with FlopCounterMode(display=False) as counter:
            results.append((all_bytes(calibrated(dense, inputs)), counter.get_total_flops()))
    assert results[0][0] == results[1][0]
    assert results[0][1] < results[1][1]


class Routed(nn.Module):
    """Both experts get every token, in an order that small errors change."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x):
        x = self.first(x)
        for index, expert in enumerate(self.experts):
            order = x[:, index].argsort()
            x = x.index_add(0, order, expert(x[order]))
        return x


def test_routed_layers_are_fitted_to_their_unquantized_inputs(monkeypatch):
    dense, inputs = nn.Sequential(Routed(), Routed()), [torch.randn(200, WIDTH)]
    model = calibrated(dense, inputs)
    monkeypatch.setattr(passes, "blocks_of", lambda model: {})
    symmetric = calibrated(dense, inputs)
    assert all_bytes(model[1].experts) == all_bytes(symmetric[1].experts)
    assert all_bytes(model[1].first) != all_bytes(symmetric[1].first)


@torch.no_grad()
def test_tokens_that_an_earlier_block_reorders_do_not_shrink_the_weights():
    first = Block(lambda x, y: x[y[:, 0].argsort()])
    dense, x = nn.Sequential(first, nn.Linear(WIDTH, WIDTH)), torch.randn(500, WIDTH)
    weight = calibrated(dense, [x])[1].weight
    assert (weight - dense[1].weight).norm() < 0.15 * dense[1].weight.norm()


def test_a_lack_of_memory_is_an_error_and_no_reason_to_change_the_method():
    dense, calls = stack(), []

    def allocate(*_):
        calls.append(torch.empty(1 << 60 if len(calls) == 2 else 0, dtype=torch.uint8))

    with dense[0].gate.register_forward_pre_hook(allocate), pytest.raises(MemoryError):
        quantize_model(dense, "nvfp4", calibration=[torch.randn(9, WIDTH)], progress=False)


def test_a_block_whose_layers_depend_on_the_input_is_calibrated_symmetrically(hessians):
    dense = stack()
    dense[1].forward = lambda x, b=dense[1]: b.down(b.up(x) if len(x) > 50 else b.gate(x))
    inputs = torch.randn(100, WIDTH).split(60)
    up = inputs_of(dense[1].up, dense, inputs).float()
    assert not quantize_model(dense, "nvfp4", calibration=inputs, progress=False).uncalibrated
    assert (hessians["1.gate.weight"].tokens, hessians["1.down.weight"].tokens) == (40, 100)
    torch.testing.assert_close(hessians["1.up.weight"].matrix, up.T @ up)


@torch.no_grad()
def test_tokens_that_are_reordered_do_not_shrink_a_layer_that_adds_to_them():
    first = Block(lambda x, y: x[y[:, 0].argsort()])
    dense, x = nn.Sequential(first, Block(torch.add)), torch.randn(500, WIDTH)
    weight, original = calibrated(dense, [x])[1].down.weight, dense[1].down.weight
    assert (weight - original).norm() < 0.15 * original.norm()
