"""Keyed dropout in transformers' models on two ranks, against one process."""

import ast
import os
import re
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from ranks import mesh_of, run_scenarios
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fewbits.rng_tracker import dropout_step, key_dropout

MANUAL = Path(__file__).parents[2] / "docs" / "rng-tracker.md"
TOKENS = torch.randint(1, 96, (16, 6), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 64}
COLUMNS = "attention.self.query", "attention.self.key", "attention.self.value", "intermediate.dense"
ROWS = "attention.output.dense", "output.dense"


def bert(attention="sdpa"):
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES, num_attention_heads=4, attn_implementation=attention)
    return transformers.BertForSequenceClassification(config).train()


def states_and_gradient(model):
    assert key_dropout(model, 1, functional=True, sharded={"*": {}}) == {}
    with dropout_step(0, range(4)):
        states = model.bert(TOKENS[:4]).last_hidden_state
    states.sin().mean().backward()
    return states.detach(), model.bert.embeddings.word_embeddings.weight.grad


def tensor_parallel(rank, folder):
    models = [bert("eager"), bert("sdpa")]
    for layer in (layer for model in models for layer in model.bert.encoder.layer):
        plan = {name: ColwiseParallel() for name in COLUMNS}
        parallelize_module(layer, mesh_of(2), plan | {name: RowwiseParallel() for name in ROWS})
    return [states_and_gradient(model) for model in models]


class Attention(nn.Module):
    def forward(self, x, bias):
        with dropout_step(0, [7, 3]):
            return F.scaled_dot_product_attention(x, x, x, bias, dropout_p=0.5)


def attention_and_gradients(split=None, replicate=torch.clone):
    torch.manual_seed(0)
    key_dropout(attention := Attention(), 1, functional=True)
    x, bias = (split or replicate)(torch.randn(2, 4, 3, 8)), replicate(torch.randn(3, 3))
    y = attention(x.requires_grad_(), bias.requires_grad_())
    return [y.detach(), *torch.autograd.grad(y, (x, bias), y.detach())]


def dtensors(rank, folder):
    def placed(how):
        return partial(distribute_tensor, device_mesh=mesh_of(2), placements=[how])

    with pytest.raises(ValueError, match="by batch or by head"):
        attention_and_gradients(placed(Shard(2)), placed(Replicate()))
    results = [attention_and_gradients(placed(Shard(dim)), placed(Replicate())) for dim in (0, 1)]
    return [[t.full_tensor() for t in result] for result in results]


def the_manuals_trainer():
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (block,) = (block for block in blocks if "class KeyedTrainer" in block)
    (definition,) = (node for node in ast.parse(block).body if isinstance(node, ast.ClassDef))
    exec(ast.unparse(definition), names := dict(globals()))
    return names["KeyedTrainer"]


def train(folder, size, accumulation, **settings):
    """Each sample's logits, which every mask of it affects, in each step of two epochs."""
    model, logits = bert(), {}
    key_dropout(model, 1, functional=True)

    def record(module, args, inputs, output):
        for tokens, row in zip(inputs["input_ids"].tolist(), output.logits.detach(), strict=True):
            logits[trainer.state.global_step, tuple(tokens)] = row

    model.register_forward_hook(record, with_kwargs=True)
    settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    settings |= {"num_train_epochs": 2, "optim": "sgd", "learning_rate": 0.1, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        folder, remove_unused_columns=False, save_strategy="no", **settings
    )
    rows = [{"input_ids": row, "labels": i % 2, "sample_id": i} for i, row in enumerate(TOKENS)]
    trainer = the_manuals_trainer()(model, arguments, train_dataset=rows)
    trainer.model_accepts_loss_kwargs = False  # BERT ignores them, and its losses would be summed.
    trainer.train()
    return logits


def under_trainer(rank, folder):
    # The group exists already, so the address is not used.
    launched = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    launched |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in launched.items()}):
        return train(folder, 2, 2)


def call(scenario, rank, folder):
    return scenario(rank, folder)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    scenarios = [tensor_parallel, dtensors, under_trainer]
    return run_scenarios(scenarios, 2, tmp_path_factory.mktemp("ranks"), call)


def test_tensor_parallel_bert_is_the_single_processs_within_rounding(results):
    torch.testing.assert_close(results(tensor_parallel), [[states_and_gradient(bert())] * 2] * 2)


def test_attention_on_dtensors_is_the_single_processs_within_rounding(results):
    torch.testing.assert_close(results(dtensors), [[attention_and_gradients()] * 2] * 2)


def test_the_manuals_trainer_ignores_the_batch_split_and_the_ranks(results, tmp_path):
    whole, (first, second) = train(tmp_path, 8, 1), results(under_trainer)
    assert (len(whole), len(first), len(second)) == (32, 16, 16)
    for split in first | second, train(tmp_path, 2, 4, gradient_checkpointing=True):
        torch.testing.assert_close(split, whole, rtol=0, atol=1e-6)
