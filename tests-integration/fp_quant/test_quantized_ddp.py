"""A quantized base under DistributedDataParallel with its defaults, on two ranks."""

import os
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from ranks import run_scenarios
from tiny_models import TOKENS, build, quantized
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fewbits.fp_quant import QuantizationConfig, QuantizedLinear, quantize_model
from fewbits.fp_quant._tensor import quantized as _tensor

SCHEMES = {"0": "nvfp4", "1": "fp8-block", "2": "mxfp6"}


def layers(seed, schemes=SCHEMES):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(40, 40) for _ in range(3)))
    quantize_model(model, schemes, scales="absmax", progress=False, activations="int8")
    config = QuantizationConfig(q_bits=6, group_size=40, source_dtype=torch.float32)
    return model.append(QuantizedLinear(40, 8, False, config, torch.float32, "cpu"))


def batch(rank):
    return torch.randn(3, 40, generator=torch.Generator().manual_seed(rank))


def adapted():
    model = build("untied")
    quantize_model(model, "nvfp4", scales="absmax", progress=False)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))


def trained(model):
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}


def alone(rank, folder):
    model = layers(seed=rank)
    with torch.no_grad():
        model(batch(0)), model(batch(0))  # the second call takes the shortcut
    with mock.patch.object(_tensor, "dequantize_blocks", None):
        replica = DistributedDataParallel(model)
    replica(batch(rank)).sum().backward()
    with torch.no_grad():
        return model(batch(0)), model[0].bias.grad, list(quantized(model))


def with_other_schemes(rank, folder):
    model = layers(0, SCHEMES | {"2": "mxfp6-e3m2"} if rank else SCHEMES)
    with pytest.raises(RuntimeError) as error:
        DistributedDataParallel(model)
    return str(error.value)


def with_an_ignored_weight(rank, folder):
    model = layers(seed=rank)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.weight"])
    DistributedDataParallel(model)
    return model[0].weight, model[1].weight


def launched(rank):
    """The variables that torchrun sets. The group exists already, so the address is not used."""
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    names |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500, "GROUP_RANK": 0}
    return mock.patch.dict(os.environ, {name: str(value) for name, value in names.items()})


def under_trainer(rank, folder):
    model = adapted()
    settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    with launched(rank):
        arguments = transformers.TrainingArguments(
            folder / "trainer", per_device_train_batch_size=1, use_cpu=True, **settings
        )
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    return trained(model)


def under_lightning(rank, folder):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = adapted()

        def training_step(self, tokens):
            return self.model(tokens, labels=tokens).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    task = Task()
    with launched(rank), mock.patch.object(dist, "destroy_process_group"):
        options = {"max_steps": 1, "default_root_dir": folder, "logger": False}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options)
        trainer.fit(task, torch.utils.data.DataLoader(TOKENS))
    assert trainer.world_size == 2
    return trained(task.model)


SCENARIOS = alone, with_other_schemes, with_an_ignored_weight, under_trainer, under_lightning


def call(scenario, rank, folder):
    return scenario(rank, folder)


@pytest.fixture(scope="module")
def results_of(tmp_path_factory):
    return run_scenarios(SCENARIOS, 2, tmp_path_factory.mktemp("ddp"), call)


def test_every_rank_gets_rank_0s_bits_without_dequantizing(results_of):
    model = layers(seed=0)
    sum(model(batch(rank)).sum() / 2 for rank in range(2)).backward()
    for output, gradient, names in results_of(alone):
        assert torch.equal(output, model(batch(0)))
        torch.testing.assert_close(gradient, model[0].bias.grad)
        assert names == list(quantized(model))


def test_every_rank_raises_if_one_has_another_scheme_of_the_same_size(results_of):
    assert all("ranks [1] differ from rank 0" in error for error in results_of(with_other_schemes))


def test_an_ignored_weight_stays_the_ranks_own(results_of):
    ignored, other = results_of(with_an_ignored_weight)[1]
    assert torch.equal(ignored, layers(seed=1)[0].weight)
    assert torch.equal(other, layers(seed=0)[1].weight)


@pytest.mark.parametrize("scenario", [under_trainer, under_lightning])
def test_lora_takes_one_processs_step_within_rounding(results_of, scenario):
    model = adapted()
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    assert all(p.any() for p in trained(model).values())
    for parameters in results_of(scenario):
        torch.testing.assert_close(parameters, trained(model))
