"""Quantization-aware training of transformers models: alone, under the Trainer, DDP and FSDP2."""

import copy

import pytest
import torch
import transformers as hf
from ranks import mesh_of, run_scenarios
from tiny_models import TOKENS, assert_same_bits, build, logits, quantized
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from fewbits.fp_quant import dequantize_model, fake_quantize_model, quantize_model
from fewbits.fp_quant.hf import FewbitsConfig


def gradients(model, tokens=TOKENS):
    model(tokens, labels=tokens).loss.backward()
    return {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "gpt-oss", "t5"])
def test_the_gradients_are_those_of_transformers_on_the_rounded_weights(kind):
    model, plain = fake_quantize_model(build(kind), "nvfp4"), build(kind)
    quantize_model(plain, "nvfp4", progress=False)
    expected = gradients(dequantize_model(plain))
    torch.testing.assert_close(gradients(model), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "gpt-oss"])
@pytest.mark.parametrize("calibrated", [False, True])
def test_training_sees_bitwise_the_logits_of_the_result(kind, calibrated):
    model = build(kind)
    if calibrated:
        quantize_model(model, "nvfp4", calibration=[TOKENS], activations="int8", progress=False)
    fake_quantize_model(model, "nvfp4", activations="int8")
    assert all(gradient.any() for gradient in gradients(model).values())
    torch.optim.SGD(model.parameters(), lr=1).step()
    trained = model(TOKENS).logits
    quantize_model(model, "nvfp4", progress=False)
    assert torch.equal(logits(model), trained)
    assert {weight.activations for weight in quantized(model).values()} == {"int8"}


@pytest.mark.parametrize("kind", ["mixtral", "gpt-oss"])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_experts_train_bitwise_as_they_will_run_in_bf16(kind, implementation):
    model = build(kind, experts_implementation=implementation).bfloat16()
    trained = fake_quantize_model(model, "nvfp4", activations="nvfp4")(TOKENS).logits
    quantize_model(model, "nvfp4", progress=False)
    assert torch.equal(logits(model), trained)


@pytest.mark.parametrize("loaded_quantized", [False, True])
def test_the_trainer_trains_saves_and_resumes(loaded_quantized, tmp_path):
    build("untied").save_pretrained(tmp_path / "base")
    options = {"quantization_config": FewbitsConfig("nvfp4")} if loaded_quantized else {}

    def trained(resume):
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options)
        settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "use_cpu": True}
        arguments = hf.TrainingArguments(tmp_path, **settings)
        model.gradient_checkpointing_enable()
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        hf.Trainer(fake_quantize_model(model, "nvfp4"), arguments, train_dataset=rows).train(resume)
        loss = model.eval()(TOKENS, labels=TOKENS).loss
        quantize_model(model, "nvfp4", progress=False)
        assert loss == model(TOKENS, labels=TOKENS).loss < 3
        return model

    model = trained(None)
    assert_same_bits(trained(str(tmp_path / "checkpoint-2")), model)
    model.save_pretrained(tmp_path / "out")
    assert_same_bits(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)


def started(calibrated):
    model = build("mixtral", num_hidden_layers=2)
    if calibrated:
        quantize_model(model, "nvfp4", calibration=[TOKENS], progress=False)
    return fake_quantize_model(model, "nvfp4")


def replicated(rank, calibrated):
    model = started(calibrated)
    tokens = TOKENS[rank, None]
    (replica := DistributedDataParallel(model))(tokens, labels=tokens).loss.backward()
    del replica
    return {name: p.grad for name, p in model.named_parameters()}


def sharded(rank, calibrated):
    model = started(calibrated)
    whole = copy.deepcopy(model)
    for module in model.model.layers[0].self_attn.q_proj, *model.model.layers, model:
        fully_shard(module, mesh=mesh_of(2))
    found = {name: g.full_tensor() for name, g in gradients(model, TOKENS[rank, None]).items()}
    torch.optim.SGD(model.parameters(), lr=1).step()
    with pytest.raises(ValueError, match="is sharded"), pytest.warns(UserWarning, match="FSDP"):
        quantize_model(model, "nvfp4", progress=False)
    options = StateDictOptions(full_state_dict=True)
    whole.load_state_dict(get_model_state_dict(model, options=options))
    quantize_model(whole, "nvfp4", progress=False)
    assert torch.equal(logits(whole), logits(model))
    return found


def both_starts(scenario, rank, _):
    return [scenario(rank, calibrated) for calibrated in (False, True)]


@pytest.fixture(scope="module")
def results_of(tmp_path_factory):
    return run_scenarios([replicated, sharded], 2, tmp_path_factory.mktemp("ranks"), both_starts)


@pytest.mark.parametrize("scenario", [replicated, sharded])
def test_two_ranks_get_the_gradients_of_one_process_within_rounding(scenario, results_of):
    expected = [gradients(started(calibrated)) for calibrated in (False, True)]
    for found in results_of(scenario):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)
