"""LoRA on a quantized base, against LoRA on that base's dequantized twin."""

import copy
import importlib
import json
import pickle
import runpy
import shutil
import sys
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from tiny_models import TOKENS, assert_same_bits, build, logits, quantized, saved

from fewbits.fp_quant import dequantize_model, quantize, quantize_model
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant._io.folder.writer import ShardWriter
from fewbits.fp_quant.hf import FewbitsConfig, merge_adapters, save_pretrained
from fewbits.fp_quant.hf._peft.base_record import silence_notice

EXAMPLE = Path(__file__).parents[2] / "packages" / "fp-quant" / "examples" / "finetune.py"
FIXTURES = EXAMPLE.parents[1] / "tests" / "fixtures"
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
    torch.testing.assert_close(logits(copy.deepcopy(model).merge_and_unload()), expected)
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


def with_initialization(base, init, kind="llama", **options):
    """Runs the steps that PEFT asks for around the initializations that need data."""
    lora = peft.tuners.lora
    options |= {
        "corda": {"corda_config": lora.config.CordaConfig()},
        "astra": {"astra_config": lora.config.AstraConfig()},
        "eva": {"eva_config": lora.EvaConfig(rho=1.0, use_label_mask=False)},
    }.get(init, {})
    config = peft.LoraConfig(
        target_modules=TARGETS[kind],
        r=4,
        fan_in_fan_out=kind == "gpt2",
        init_lora_weights=init,
        **options,
    )
    tokens = torch.randint(99, (8, 48), generator=torch.Generator().manual_seed(0))
    if init in ("corda", "astra"):
        preprocess = getattr(
            importlib.import_module(f"peft.tuners.lora.{init}"), f"preprocess_{init}"
        )
        preprocess(base, config, run_model=lambda: [base(row[None]) for row in tokens])
    torch.manual_seed(0)
    model = peft.get_peft_model(base, config)
    if init == "eva":
        peft.initialize_lora_eva_weights(model, [{"input_ids": tokens}], show_progress_bar=False)
    return model.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on using each of them
@pytest.mark.parametrize(
    ("init", "options"),
    [
        *((init, {}) for init in ("pissa", "olora", "corda", "astra")),
        *((init, {}) for init in ("eva", "mica", "orthogonal")),
        ("pissa", {"kind": "gpt2"}),
        ("pissa", {"use_dora": True}),
        (True, {"kasa_config": peft.tuners.lora.KasaConfig()}),
    ],
)
def test_an_initialization_gives_the_twins_adapter_and_its_base_rounded(init, options, tmp_path):
    base = base_in(tmp_path, options.get("kind", "llama"))
    twin = with_initialization(dequantize_model(copy.deepcopy(base)), init, **options)
    model = with_initialization(copy.deepcopy(base), init, **options)
    assert len(quantized(model)) == len(quantized(base))
    for name, weight in model.state_dict().items():
        expected = twin.state_dict()[name]
        if name not in quantized(model):
            torch.testing.assert_close(weight, expected, atol=1e-3, rtol=1e-3)
        elif not torch.equal(weight, expected):
            turn = torch.t if weight._transposed else torch.clone
            rounded = turn(quantize(turn(expected), "nvfp4", scales="search").dequantize())
            # The twin's decomposition may differ in its last bits, which can flip a code.
            assert torch.isclose(weight.dequantize(), rounded, rtol=1e-3).float().mean() > 0.99
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    if init not in ("corda", "astra"):  # whose loading needs the data again, on any base
        model.save_pretrained(tmp_path / "adapter")
        loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        assert torch.equal(logits(loaded), logits(model))
    torch.testing.assert_close(
        logits(copy.deepcopy(model).merge_and_unload()), logits(model), atol=1e-4, rtol=1e-4
    )


def test_fast_pissa_rounds_its_residual_and_loads_and_converts_to_plain_lora(tmp_path):
    base = base_in(tmp_path)
    model = adapted(copy.deepcopy(base), init_lora_weights="pissa_niter_4").eval()
    layer = model.get_base_model().model.layers[0].mlp.down_proj
    residual = base.model.layers[0].mlp.down_proj.weight - layer.get_delta_weight("default")
    rounded = quantize(residual.detach(), "nvfp4", scales="search")
    assert (layer.weight.packed.codes == rounded.packed.codes).float().mean() > 0.99
    model.save_pretrained(tmp_path / "pissa")
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "pissa")
    assert torch.equal(logits(loaded), logits(model))
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    model.save_pretrained(
        tmp_path / "lora", path_initial_model_for_weight_conversion=str(tmp_path / "initial")
    )
    expected = logits(base)  # since nothing was trained
    converted = peft.PeftModel.from_pretrained(base, tmp_path / "lora")
    torch.testing.assert_close(logits(converted), expected, atol=1e-3, rtol=1e-3)


def test_the_residual_has_the_same_codes_in_any_dtype_and_after_any_seed(tmp_path):
    base, residuals = base_in(tmp_path), []
    for seed, dtype in enumerate([torch.float32, torch.bfloat16]):
        torch.manual_seed(seed)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa_niter_1")
        model = peft.get_peft_model(copy.deepcopy(base).to(dtype), config)
        assert logits(model).dtype == dtype
        residuals.append([weight.packed.codes for weight in quantized(model).values()])
    assert all(map(torch.equal, *residuals))


def test_loftq_keeps_the_base_and_says_why(tmp_path):
    base = base_in(tmp_path)
    expected = logits(base)
    with pytest.warns(UserWarning, match="adapter starts at zero"):
        model = with_initialization(base, "loftq", loftq_config=peft.LoftQConfig())
    assert len(quantized(model)) == 7
    assert torch.equal(logits(model), expected)


def test_a_failed_initialization_keeps_the_packed_weights(tmp_path):
    base = base_in(tmp_path)
    expected = copy.deepcopy(base)
    with pytest.raises(ValueError, match="preprocess_corda"):
        adapted(base, init_lora_weights="corda")
    assert_same_bits(base, expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {"target_modules": "all-linear"}),
        ("gpt-oss", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_adapters_on_experts_train_like_the_twins_and_save_load_and_merge(kind, options, tmp_path):
    base, models = base_in(tmp_path, kind), []
    for each in copy.deepcopy(base), dequantize_model(copy.deepcopy(base)):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(each, peft.LoraConfig(task_type="CAUSAL_LM", **options)))
    model, twin = models
    assert sum("experts" in name and "lora_A" in name for name in model.state_dict()) == 2
    losses = train(model, tmp_path / "run")
    assert losses == pytest.approx(train(twin, tmp_path / "twin"), rel=1e-3)
    assert losses[-1] < losses[0] - 0.05
    assert len(quantized(model)) == len(quantized(base))
    expected = logits(model)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "run" / "checkpoint-4")
    assert torch.equal(logits(loaded), expected)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = type(base).from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("written_by_0_1", [False, True])
def test_a_folder_with_everything_merged_converts(kind, written_by_0_1, tmp_path):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    merged = peft.get_peft_model(base_in(tmp_path, kind), config).merge_and_unload()
    folder = tmp_path / "merged"
    merged.save_pretrained(folder)
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    if written_by_0_1:  # which kept the config, the manifest and the model's own names
        shutil.copy(tmp_path / "base" / "config.json", folder)
        shards = ShardWriter(folder)
        shards.add(dict(merged.named_parameters()))
        shards.finish()
    assert main(["convert", str(folder), str(tmp_path / "out"), "--scheme=nvfp4", "--quiet"]) == 0
    quantize_model(merged, "nvfp4", progress=False)
    assert_same_bits(type(merged).from_pretrained(tmp_path / "out"), merged)


@pytest.mark.parametrize("route", ["lora", "no task", "prompt", "add_adapter"])
def test_an_adapter_warns_unless_its_base_is_quantized_as_in_training(route, tmp_path):
    config = FewbitsConfig("mxfp4", skip="o_proj")
    model = saved("llama", tmp_path / "plain").from_pretrained(
        tmp_path / "plain", quantization_config=config
    )
    task = {} if route == "no task" else {"task_type": "CAUSAL_LM"}
    adapter = peft.LoraConfig(init_lora_weights=False, **task)
    if route == "prompt":
        adapter = peft.PromptTuningConfig(num_virtual_tokens=2, **task)
    if route == "add_adapter":
        model.add_adapter(adapter)
    else:
        model = peft.get_peft_model(model, adapter)
    model.eval().save_pretrained(tmp_path / "adapter")
    auto = {"no task": peft.AutoPeftModel, "add_adapter": hf.AutoModelForCausalLM}
    load = auto.get(route, peft.AutoPeftModelForCausalLM).from_pretrained
    advice = r"quantized to mxfp4.*FewbitsConfig\('mxfp4', skip=\['o_proj'\]"
    for options in {"quantization_config": FewbitsConfig("fp8")}, {}:
        with pytest.warns(UserWarning, match=advice):
            plain = load(tmp_path / "adapter", **options)
    plain.save_pretrained(tmp_path / "again")
    assert "fewbits" not in (tmp_path / "again" / "adapter_config.json").read_text()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        silence_notice()  # pytest has reset the filters
        loaded = load(tmp_path / "adapter", quantization_config=config)
    assert torch.equal(logits(loaded), logits(model))
    # All that a process without fewbits gets.
    with pytest.warns(UserWarning, match="must_be_quantized_with_fewbits_to_mxfp4"):
        peft.PeftConfig.from_pretrained(tmp_path / "adapter")


def test_a_version_1_record_is_read_and_a_newer_one_is_refused():
    config = peft.PeftConfig.from_pretrained(FIXTURES / "adapter-v1")
    newer = copy.deepcopy(config)
    with pytest.warns(UserWarning, match="quantized to nvfp4, but this one is not quantized"):
        model = peft.get_peft_model(build("llama"), config)
    assert b"fewbits" not in pickle.dumps(model)
    newer.auto_mapping["fewbits"]["version"] = 99
    with pytest.raises(ValueError, match="newer than"):
        peft.get_peft_model(build("llama"), newer)


def test_the_example_lowers_the_loss(tmp_path, monkeypatch, capsys):
    saved("llama", tmp_path, max_position_embeddings=128)
    monkeypatch.setattr(sys, "argv", ["finetune", "--model", str(tmp_path), "--steps=10"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = dict(line.partition(": ")[::2] for line in capsys.readouterr().out.splitlines())
    losses = list(map(float, lines["Loss"].split()))
    assert losses[-1] < losses[0] - 0.1
    assert lines["Merged"] == lines["After"]


def test_a_damaged_record_and_a_model_without_adapters_are_refused():
    config = peft.LoraConfig(auto_mapping={"fewbits": {"schemes": "nvfp4"}})
    with pytest.raises(ValueError, match=r"fewbits record.*it is damaged\."):
        peft.get_peft_model(build("llama"), config)
    with pytest.raises(TypeError, match="must be PEFT's"):
        merge_adapters(build("llama"))


def test_nothing_of_ours_stays_on_an_unquantized_model_with_a_learned_prompt():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    assert b"fewbits" not in pickle.dumps(peft.get_peft_model(build("llama"), config))


def test_merge_adapters_takes_a_weight_that_was_quantized_by_hand():
    model = adapted(build("llama"), init_lora_weights=False).eval()
    layer = model.get_base_model().model.layers[0].mlp.down_proj.base_layer
    layer.weight = torch.nn.Parameter(quantize(layer.weight, "nvfp4"), requires_grad=False)
    expected = logits(model)
    torch.testing.assert_close(logits(merge_adapters(model)), expected)


def test_a_rewriting_initialization_leaves_the_adapter_in_the_models_dtype(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa")
    base = base_in(tmp_path).to(torch.bfloat16)
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=False)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
