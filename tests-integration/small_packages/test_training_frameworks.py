"""A deferred, guarded, keyed and converted model under DDP, Trainer and Lightning, on two ranks."""

import os
from unittest import mock

import pytest
import torch
from ranks import run_scenarios
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fewbits.dtype_guard import guard
from fewbits.meta_init import init_meta_context, materialize_module
from fewbits.rng_tracker import dropout_step, key_dropout
from fewbits.scaling_meta import convert

transformers = pytest.importorskip("transformers")
lightning = pytest.importorskip("lightning")

STEPS, RATE = 3, 0.1
SAMPLES = torch.linspace(-2, 2, 64).view(2, 32).square() * torch.tensor([[1.0], [-2.0]])
SAMPLES = SAMPLES + torch.linspace(0, 1, 32)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.Dropout(), nn.LayerNorm(32))
        self.steps = 0

    def forward(self, ids):
        self.steps += 1
        with dropout_step(self.steps, ids):
            return {"loss": self.layers(SAMPLES[ids]).sin().mean()}


def build():
    torch.manual_seed(0)
    with init_meta_context():
        model = Net()
    key_dropout(model, 1)
    return convert(guard(model, "layers.2"), "delayed")


def sgd(model):
    return torch.optim.SGD(model.parameters(), RATE)


def train(model, rank):
    optimizer = sgd(model)
    for _ in range(STEPS):
        model(torch.tensor([rank]))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


def values(model):
    return {name: torch.tensor(tensor.tolist()) for name, tensor in model.state_dict().items()}


def ddp(rank, _):
    train(DistributedDataParallel(model := materialize_module(build())), rank)
    return values(model)


def ddp_never_materialized(rank, _):
    train(DistributedDataParallel(model := build()), rank)
    return values(model)


def ddp_too_early(rank, _):
    wrapped = DistributedDataParallel(model := build())
    for module in wrapped, model.layers[0]:
        with pytest.raises(RuntimeError, match="before you wrap it"):
            materialize_module(module)
    del wrapped
    train(DistributedDataParallel(materialize_module(model)), rank)
    return values(model)


def hf_trainer(rank, folder):
    model = materialize_module(build())
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"ids": index} for index in range(2)]
    transformers.Trainer(
        model, arguments, train_dataset=data, optimizers=(sgd(model), None)
    ).train()
    return values(model)


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = build()

    def configure_model(self):
        materialize_module(self)

    def training_step(self, batch, _):
        return self.net(batch)

    def configure_optimizers(self):
        return sgd(self)


def lightning_trainer(rank, folder):
    model = Lit()
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_steps=STEPS, default_root_dir=folder, **options
    )
    trainer.fit(model, torch.utils.data.DataLoader(range(2)))
    return values(model.net)


def launched(scenario, rank, folder):
    """The variables that torchrun would set. The process group exists already."""
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in ranks.items()}):
        return scenario(rank, folder)


SCENARIOS = [ddp, ddp_never_materialized, hf_trainer, lightning_trainer, ddp_too_early]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_scenarios(SCENARIOS, 2, tmp_path_factory.mktemp("ranks"), launched)


def test_ddp_follows_one_process_within_fp8_rounding(results):
    model = materialize_module(build())
    start = values(model)
    optimizer = sgd(model)
    for _ in range(STEPS):
        model(torch.arange(2))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    found = results(ddp)[0]
    for name, expected in model.named_parameters():
        moved = (expected - start[name]).abs().max().item()
        torch.testing.assert_close(found[name], expected.detach(), rtol=0, atol=moved / 4)
    assert found["layers.0.scaling_ograd_amax_counter"] == STEPS


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_rank_ends_as_under_plain_ddp_bitwise(results, scenario):
    for found in results(scenario):
        torch.testing.assert_close(found, results(ddp)[0], rtol=0, atol=0)
