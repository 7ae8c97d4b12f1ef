"""LoRA on a quantized base, against LoRA on that base's dequantized twin."""

import copy
import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from tiny_models import TOKENS, assert_same_bits, logits, quantized, saved

from fewbits.fp_quant import dequantize_model
from fewbits.fp_quant.hf import FewbitsConfig, merge_adapters, save_pretrained

EXAMPLE = Path(__file__).parents[1] / "packages" / "fp-quant" / "examples" / "finetune.py"
TARGETS = {"llama": ["q_proj", "down_proj"], "gpt2": ["c_attn"], "mixtral": ["q_proj"]}


def base_in(folder, kind="llama"):
    architecture = saved(kind, folder / "plain", initializer_range=0.2)
    config = FewbitsConfig("nvfp4")
    architecture.from_pretrained(folder / "plain", quantization_config=config).save_pretrained(
        folder / "base"
    )
    return architecture.from_pretrained(folder / "base")


def adapted(base, kind="llama", **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        target_modules=TARGETS[kind],
        fan_in_fan_out=kind == "gpt2",
        task_type="CAUSAL_LM",
        **options,
    )
    return peft.get_peft_model(base, config)


def train(model, folder, **options):
    settings = hf.TrainingArguments(
        folder,
        max_steps=4,
        learning_rate=0.5,
        optim="sgd",
        logging_steps=1,
        use_cpu=True,
        **options,
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = hf.Trainer(model, settings, train_dataset=rows)
    trainer.train()
    model.eval()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_trainer_takes_the_twins_steps_and_its_checkpoint_loads(checkpointing, tmp_path):
    base = base_in(tmp_path)
    model, twin = adapted(copy.deepcopy(base)), adapted(dequantize_model(copy.deepcopy(base)))
    losses = train(model, tmp_path / "run", gradient_checkpointing=checkpointing)
    assert losses == pytest.approx(train(twin, tmp_path / "twin"), rel=1e-4)
    assert losses[-1] < losses[0] - 0.05
    adapter = tmp_path / "run" / "checkpoint-4"
    for loaded in (
        peft.PeftModel.from_pretrained(base, adapter),
        hf.AutoModelForCausalLM.from_pretrained(adapter),
    ):
        assert len(quantized(loaded)) == 7
        assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize(
    ("kind", "dora"), [("llama", False), ("llama", True), ("gpt2", False), ("mixtral", False)]
)
def test_merging_is_exact_and_leaves_the_other_weights_packed(kind, dora, tmp_path, device):
    base = base_in(tmp_path, kind).to(device)
    count, before = len(quantized(base)), logits(base)
    model = adapted(base, kind, init_lora_weights=False, use_dora=dora).eval()
    expected, twin = logits(model), dequantize_model(copy.deepcopy(model)).merge_and_unload()
    assert not torch.allclose(expected, before, atol=1e-2)
    merged = merge_adapters(model)
    assert len(quantized(merged)) == count - len(TARGETS[kind])
    assert all(map(torch.equal, merged.parameters(), twin.parameters()))
    torch.testing.assert_close(logits(merged), expected, atol=1e-4, rtol=1e-4)
    merged.save_pretrained(tmp_path / "merged")
    assert_same_bits(type(merged).from_pretrained(tmp_path / "merged").to(device), merged)


def test_preparing_for_training_widens_the_dtype_and_keeps_the_codes(tmp_path):
    base = base_in(tmp_path).to(torch.bfloat16)
    logits(base)  # so that each weight has bound its kernel
    expected = copy.deepcopy(base).to(torch.float32)
    assert_same_bits(peft.prepare_model_for_kbit_training(base).eval(), expected)
    attention = base.model.layers[0].self_attn
    with pytest.raises(RuntimeError, match="read-only"):
        attention.k_proj.weight.data = attention.v_proj.weight.data


def test_a_merge_or_save_that_cannot_work_changes_nothing(tmp_path):
    model = adapted(base_in(tmp_path), init_lora_weights=False)
    expected = logits(model)
    with pytest.raises(RuntimeError, match="call dequantize_model"):
        model.merge_and_unload()
    with pytest.raises(ValueError, match="has adapters"):
        save_pretrained(model.get_base_model(), tmp_path / "out")
    assert torch.equal(logits(model), expected)
    model.get_base_model().model.layers[0].mlp.down_proj.lora_B.default.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"lora_B.* holds NaN"):
        merge_adapters(model)
    assert len(quantized(model)) == 7


def test_the_example_lowers_the_loss(tmp_path, monkeypatch, capsys):
    saved("llama", tmp_path, max_position_embeddings=128)
    monkeypatch.setattr(sys, "argv", ["finetune", "--model", str(tmp_path), "--steps=10"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = dict(line.partition(": ")[::2] for line in capsys.readouterr().out.splitlines())
    losses = list(map(float, lines["Loss"].split()))
    assert losses[-1] < losses[0] - 0.1
    assert lines["Merged"] == lines["After"]
