"""Guarded models under DDP and FSDP2 on two gloo processes, against one process.

Starting the ranks is the slow part, so they run every scenario once and the tests read the results.
"""

import pytest
import torch
from ranks import mesh_of, run_scenarios
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from fewbits.dtype_guard import DTypeInvariantTensor, ParallelParameter, audit, guard

RANKS = 2
BF16 = torch.bfloat16
POLICY = MixedPrecisionPolicy(param_dtype=BF16, reduce_dtype=torch.float32)


class Waves(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.inv_freq = nn.Buffer(wrap(0.7 ** torch.arange(8.0)))
        self.gain = nn.Parameter(wrap(torch.full((8,), 1.001)))

    def forward(self, positions):
        return (positions[:, None] * self.inv_freq).cos() * self.gain


class Model(nn.Module):
    def __init__(self, wrap=torch.clone):
        super().__init__()
        torch.manual_seed(0)
        self.waves = Waves(wrap)
        self.head = nn.Linear(8, 4)
        self.head.weight = ParallelParameter(self.head.weight)

    def forward(self, positions):
        waves = self.waves(positions)
        return self.head(waves.to(BF16)), waves


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def step(model, rank, waves):
    output, features = model(torch.arange(8000, 8004) + 4 * rank)
    output.float().sum().backward()
    return {"output": output.detach(), "features": features.detach()} | {
        "gradient": None if waves.gain.grad is None else whole(waves.gain.grad),
        "findings": [(finding.name, finding.problem) for finding in audit(model)],
    }


def ddp(rank, mesh, wrap=torch.clone):
    model = guard(Model(wrap), "waves").to(BF16)
    model.waves.inv_freq += rank  # DDP must overwrite this with rank 0's, at full precision
    return step(nn.parallel.DistributedDataParallel(model), rank, model.waves)


def ddp_invariant(rank, mesh):
    return ddp(rank, mesh, DTypeInvariantTensor)


def fsdp_own_policy(rank, mesh, wrap=torch.clone):
    model = guard(Model(wrap), "waves")
    fully_shard(model.waves, mesh=mesh)
    return step(fully_shard(model, mesh=mesh, mp_policy=POLICY), rank, model.waves)


def fsdp_invariant(rank, mesh):
    return fsdp_own_policy(rank, mesh, DTypeInvariantTensor)


def fsdp_cast_after_sharding(rank, mesh):
    model = guard(Model(), "waves")
    fully_shard(model.waves, mesh=mesh, reshard_after_forward=False)
    fully_shard(model, mesh=mesh).waves.unshard()
    model.to(BF16)
    # Nothing has run yet, so FSDP2 has not fixed its dtypes.
    return step(model, rank, model.waves)


def fsdp_ignored(rank, mesh):
    model = guard(Model(), "waves")
    model.waves.gain.requires_grad_(False)
    fully_shard(model, mesh=mesh, mp_policy=POLICY, ignored_params={model.waves.gain})
    return step(model, rank, model.waves)


def fsdp_without_the_line(rank, mesh):
    model = fully_shard(guard(Model(), "waves"), mesh=mesh, mp_policy=POLICY)
    return step(model, rank, model.waves)


TRAINING = [ddp, ddp_invariant, fsdp_own_policy, fsdp_invariant, fsdp_cast_after_sharding]
SCENARIOS = [*TRAINING, fsdp_ignored, fsdp_without_the_line]


def call(scenario, rank, folder):
    return scenario(rank, mesh_of(RANKS))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_scenarios(SCENARIOS, RANKS, tmp_path_factory.mktemp("ranks"), call)


@pytest.fixture(scope="module")
def controls():
    """Each rank's batch on one process, with only the head cast and no guard."""
    models = [Model() for _ in range(RANKS)]
    for model in models:
        model.head.to(BF16)
    return [step(model, rank, model.waves) for rank, model in enumerate(models)]


@pytest.mark.parametrize("scenario", [*TRAINING, fsdp_ignored])
def test_the_forward_pass_matches_one_process_bitwise(scenario, results, controls):
    for result, control in zip(results(scenario), controls, strict=True):
        for key in "features", "output":
            torch.testing.assert_close(result[key], control[key], rtol=0, atol=0)
        assert result["findings"] == []


@pytest.mark.parametrize("scenario", TRAINING)
def test_a_guarded_gradient_is_the_fp32_mean_over_ranks_bitwise(scenario, results, controls):
    if torch.__version__ < "2.8" and scenario.__name__.startswith("fsdp"):
        pytest.skip("torch 2.7's FSDP2 sums gradients over gloo, guarded or not")
    mean = sum(control["gradient"] for control in controls) / RANKS
    for result in results(scenario):
        torch.testing.assert_close(result["gradient"], mean, rtol=0, atol=0)


def test_audit_finds_a_guarded_parameter_that_fsdp_casts(results, controls):
    for result, control in zip(results(fsdp_without_the_line), controls, strict=True):
        assert not torch.equal(result["features"], control["features"])
        assert result["findings"] == [("waves.gain", "exposed")]
