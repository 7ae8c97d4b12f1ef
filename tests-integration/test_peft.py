"""LoRA on a quantized base, against LoRA on that base's dequantized twin."""

import copy
import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from tiny_models import TOKENS, assert_same_bits, build, logits, quantized, saved

from fewbits.fp_quant import dequantize_model, quantize_model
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
@pytest.mark.parametrize("merge", [merge_adapters, lambda model: model.merge_and_unload()])
def test_merging_is_exact_and_leaves_the_other_weights_packed(kind, dora, merge, tmp_path, device):
    base = base_in(tmp_path, kind).to(device)
    count, before = len(quantized(base)), logits(base)
    model = adapted(base, kind, init_lora_weights=False, use_dora=dora).eval()
    expected, twin = logits(model), dequantize_model(copy.deepcopy(model)).merge_and_unload()
    assert not torch.allclose(expected, before, atol=1e-2)
    merged = merge(model)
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
    with pytest.raises(ValueError, match="has adapters"):
        save_pretrained(model.get_base_model(), tmp_path / "out")
    assert torch.equal(logits(model), expected)
    model.get_base_model().model.layers[0].mlp.down_proj.lora_B.default.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"lora_B.* holds NaN"):
        merge_adapters(model)
    with pytest.raises(ValueError, match="NaNs detected"):
        model.get_base_model().model.layers[0].mlp.down_proj.merge(safe_merge=True)
    assert len(quantized(model)) == 7


def test_a_model_that_was_quantized_after_it_got_adapters_merges():
    model = adapted(build("llama"), init_lora_weights=False).eval()
    quantize_model(model, "nvfp4", skip=["lora_A", "lora_B"], progress=False)
    expected = logits(model)
    torch.testing.assert_close(logits(merge_adapters(model)), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about ties and saved embeddings
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
)
def test_adapters_on_a_quantized_tied_embedding_train_save_load_and_merge(options, tmp_path):
    config = FewbitsConfig({"lm_head": "fp8", "*": "nvfp4"})
    base = saved("llama", tmp_path).from_pretrained(tmp_path, quantization_config=config)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**options))
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    expected = logits(model)
    assert not torch.allclose(expected, logits(base), atol=1e-4)
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert torch.equal(logits(loaded), expected)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(type(base).from_pretrained(tmp_path / "merged")), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_transformers_saves_its_own_adapter_on_a_quantized_embedding(tmp_path):
    config = FewbitsConfig({"embed_tokens": "fp8"})
    model = saved("untied", tmp_path).from_pretrained(tmp_path, quantization_config=config)
    base = copy.deepcopy(model)
    model.add_adapter(peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert torch.equal(logits(loaded), logits(model))


def test_the_example_lowers_the_loss(tmp_path, monkeypatch, capsys):
    saved("llama", tmp_path, max_position_embeddings=128)
    monkeypatch.setattr(sys, "argv", ["finetune", "--model", str(tmp_path), "--steps=10"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = dict(line.partition(": ")[::2] for line in capsys.readouterr().out.splitlines())
    losses = list(map(float, lines["Loss"].split()))
    assert losses[-1] < losses[0] - 0.1
    assert lines["Merged"] == lines["After"]
