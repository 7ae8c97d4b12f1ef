import pytest
import torch
from support import assert_bitwise, in_fp4_too, loss_of, mlp, train
from torch.utils.checkpoint import checkpoint

from fewbits.scaling_meta import Float8Linear, HealthMonitor, convert


def test_saturated_and_flushed_values_are_counted(device):
    layer = Float8Linear(4, 4, recipe="delayed", device=device)
    with HealthMonitor(layer) as health:
        for values in [1.0] * 8, [2, 1.75, 1, 0, 1e-9, -1e-9, 1e-6, 0.1], [1.0] * 8:
            layer(torch.tensor(values, device=device).view(2, 4)).sum().backward()
    inputs = {name: values.tolist() for name, values in health.history()["", "input"].items()}
    assert inputs == {
        "scale": [256, 256, 128],
        "saturated": [0, 1 / 8, 0],
        "flushed": [0, 3 / 8, 0],
    }
    row = "(model) input 3 2^7 2^7 to 2^8 4.167% 12.500% 12.500% 37.500%"
    assert str(health).splitlines()[1].split() == row.split()


@in_fp4_too
def test_watching_changes_nothing_and_ends_when_closed(recipe):
    watched, plain = convert(mlp(), recipe), convert(mlp(), recipe)
    with HealthMonitor(watched, length=3) as health:
        for model in watched, plain:
            train(model, torch.optim.SGD(model.parameters(), 0.1), range(4))
    before = health.history()
    assert_bitwise(watched.state_dict(), plain.state_dict())
    loss_of(watched, 9).backward()
    assert_bitwise(health.history(), before)
    assert [len(measures["scale"]) for measures in before.values()] == [3] * 6


def test_recomputation_and_evaluation_are_not_counted():
    model = convert(mlp())
    health = HealthMonitor(model)
    loss_of(model, 0, lambda x: checkpoint(model, x, use_reentrant=False)).backward()
    loss_of(model.eval(), 1)
    assert {len(measures["scale"]) for measures in health.history().values()} == {1}
    with pytest.raises(RuntimeError, match="already has a monitor"):
        HealthMonitor(model)
    with pytest.raises(ValueError, match="no FP8 layer"):
        HealthMonitor(mlp())
