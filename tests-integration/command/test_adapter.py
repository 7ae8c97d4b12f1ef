"""convert --adapter, against PEFT's merge_and_unload followed by a plain convert."""

import json
import shutil
import weakref
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from tiny_models import CHAT_TEMPLATE, assert_same_bits, logits, quantized, saved, tokenizer

from fewbits.fp_quant import quantize_model
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant._io.folder import reader, writer
from fewbits.fp_quant.hf import load_pretrained, merge_adapters

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
WEIGHTS = "adapter/adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
LINEAR = {"target_modules": "all-linear"}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
PATTERNS = {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {"^model.*v_proj": 3}}
CONV1D = {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}
BOTH_ENDS = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def train(model, **settings):
    """Saves an adapter in which every trainable value has changed."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) / 20
    model.save_pretrained("adapter")
    return model.eval()


def prepare(kind="untied", dtype=torch.float32, **settings):
    architecture = saved(kind, "base", dtype)
    train(architecture.from_pretrained("base"), **settings or ATTENTION)
    return architecture


def convert(*options, source="base"):
    assert main(["convert", source, "out", "--adapter=adapter", "--quiet", *options]) == 0
    return load_pretrained("out")


def by_peft(base, *options):
    peft.PeftModel.from_pretrained(base, "adapter").merge_and_unload().save_pretrained("merged")
    tokenizer().save_pretrained("merged")
    assert main(["convert", "merged", "expected", "--quiet", *options]) == 0
    return load_pretrained("expected")


CASES = {
    "patterns": ("llama", LINEAR | PATTERNS),
    "rsLoRA": ("llama", LINEAR | PATTERNS | {"use_rslora": True}),
    "DoRA": ("llama", LINEAR | {"use_dora": True}),
    "Conv1D": ("gpt2", CONV1D | {"bias": "all"}),
    "Conv1D with DoRA": ("gpt2", CONV1D | {"use_dora": True, "bias": "lora_only"}),
    "lora_bias": ("gpt2", CONV1D | {"lora_bias": True}),
    "embeddings": ("untied", {"target_modules": ["embed_tokens", "lm_head", "up_proj"]}),
    "saved modules": ("untied", ATTENTION | {"modules_to_save": ["lm_head", "mlp", "norm"]}),
    "saved and tied": ("llama", ATTENTION | BOTH_ENDS),
    "tokens": ("untied", ATTENTION | {"trainable_token_indices": [5, 61]}),
    "tied tokens": ("llama", ATTENTION | {"trainable_token_indices": [5, 61]}),
    "experts": ("mixtral", EXPERTS),
    "transposed experts": ("gpt-oss", EXPERTS),
    "tied biases": ("bert", {"target_modules": ["query"], "bias": "all"}),
    "renamed keys and a convolution": ("vit", {"target_modules": ["projection", "q_proj"]}),
    "encoder-decoder": ("t5", {"target_modules": ["q", "wo"], "task_type": "SEQ_2_SEQ_LM"}),
}


@pytest.mark.parametrize(("kind", "settings"), CASES.values(), ids=CASES)
def test_the_result_has_the_bits_of_pefts_merge(kind, settings):
    # Few weights are quantized, so that rounding hides no difference in the others.
    dtype = torch.bfloat16 if kind in ("llama", "gpt2", "mixtral") else torch.float32
    architecture = prepare(kind, dtype, **settings)
    last = {"gpt2": "attn.c_proj", "bert": "intermediate.dense", "t5": "wi"}.get(kind, "o_proj")
    model = convert(scheme := f"--scheme={last}=mxfp8")
    assert_same_bits(model, by_peft(architecture.from_pretrained("base"), scheme))
    assert model.all_tied_weights_keys == architecture.from_pretrained("base").all_tied_weights_keys


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", ["--format=compressed-tensors"]),
        ("mixtral", ["--format=compressed-tensors", "--scheme=fp8"]),
        ("llama", ["--calibrate=text", "--windows=2"]),
    ],
)
def test_scales_and_calibration_see_the_merged_weights(kind, options):
    Path("text").write_text("How vexingly quick daft zebras jump! " * 4)
    architecture = prepare(kind, **LINEAR)
    model = convert(*options)
    assert_same_bits(model, by_peft(architecture.from_pretrained("base"), *options))


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        (ATTENTION | {"modules_to_save": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
)
def test_tied_weights_give_the_outputs_of_the_unmerged_adapter(settings, stays_tied):
    """PEFT's merge would add each update to both weights, which the adapter never did."""
    base = saved("llama", "base").from_pretrained("base")
    quantize_model(base, {"down_proj": "fp8"}, progress=False)
    expected = logits(train(base, **settings).get_base_model())
    model = convert("--scheme=down_proj=fp8")
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=2e-6)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == stays_tied
    assert torch.equal(logits(hf.AutoModelForCausalLM.from_pretrained("out")), logits(model))


def test_an_adapter_for_experts_that_were_modules_is_merged():
    saved("mixtral", "base")
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=["w1", "w2", "w3"]).save_pretrained("adapter")
    weights, adapter = safetensors.torch.load_file("base/model.safetensors"), {}
    for name, weight in weights.items():
        if ".experts." in name:
            a, b = torch.randn(2, weight.shape[1]) / 9, torch.randn(len(weight), 2) / 9
            stem = "base_model.model." + name.removesuffix(".weight")
            adapter |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
            weight += 3 * b @ a
    safetensors.torch.save_file(adapter, WEIGHTS)
    model = convert("--scheme=o_proj=fp8")
    safetensors.torch.save_file(weights, "base/model.safetensors")
    expected = hf.AutoModelForCausalLM.from_pretrained("base").model.layers[0].mlp.state_dict()
    torch.testing.assert_close(model.model.layers[0].mlp.state_dict(), expected)


@pytest.mark.parametrize("kind", ["llama", "untied"])
def test_added_tokens_and_the_adapters_tokenizer_travel(kind):
    architecture = saved(kind, "base")
    Path("base/chat_template.jinja").write_text("old")
    Path("base/added_tokens.json").write_text('{"<old>": 99}')

    def resized():
        model = architecture.from_pretrained("base")
        model.resize_token_embeddings(100, mean_resizing=False)
        return model

    train(resized(), **ATTENTION, trainable_token_indices=[99])
    words = tokenizer()
    words.add_tokens(["<tool>"])
    words.chat_template = CHAT_TEMPLATE
    words.save_pretrained("adapter")
    assert_same_bits(convert(), by_peft(resized()))
    words = hf.AutoTokenizer.from_pretrained("out")
    assert (words.chat_template, words.encode("<tool>"), len(words)) == (CHAT_TEMPLATE, [99], 100)
    assert not Path("out/adapter_config.json").exists()


def test_the_card_calls_the_result_a_fine_tune():
    prepare()
    convert(source=shutil.copytree("base", "models--some--name/snapshots/abc"))
    card = Path("out/README.md").read_text()
    assert "base_model: some/name\nbase_model_relation: finetune" in card
    assert "--adapter DIR" in card


@pytest.mark.parametrize("format", ["fewbits", "compressed-tensors"])
@pytest.mark.parametrize("scheme", [None, "fp8"])
def test_a_quantized_base_keeps_the_codes_of_its_other_weights(format, scheme, capsys):
    saved("llama", "base")
    assert main(["convert", "base", "packed", f"--format={format}", "--quiet"]) == 0
    expected = merge_adapters(train(load_pretrained("packed"), target_modules=["down_proj"]))
    if scheme:
        quantize_model(expected, scheme, progress=False)
    capsys.readouterr()
    model = convert(f"--format={format}", *[f"--scheme={scheme}"] * bool(scheme), source="packed")
    assert_same_bits(model, expected)
    assert len(quantized(model)) == 6 + bool(scheme)
    assert ("leaves 1 weights unquantized" in capsys.readouterr().err) == (not scheme)


def test_each_weight_and_adapter_tensor_is_let_go(monkeypatch):
    architecture = saved("untied", "base", num_hidden_layers=4)
    train(architecture.from_pretrained("base"), **LINEAR)
    seen, held, read = [], [], reader.Checkpoint.read

    def watch(checkpoint, name):
        held.append(sum(reference() is not None for reference in seen))
        tensor = read(checkpoint, name)
        seen.extend([weakref.ref(tensor.untyped_storage())] * ("_proj" in name))
        return tensor

    monkeypatch.setattr(reader.Checkpoint, "read", watch)
    assert main(["convert", "base", "out", "--adapter=adapter", "--quiet"]) == 0
    assert len(seen) >= 3 * 28
    assert max(held) <= 3


@pytest.fixture
def refusal(folder, capsys, monkeypatch):
    """The error of a command that must fail before it converts a tensor, and leave nothing."""

    def run(*options, source="base", out="out"):
        before = set(folder.rglob("*"))
        monkeypatch.setattr(writer.ShardWriter, "add", lambda *_: pytest.fail("It began the work."))
        capsys.readouterr()
        assert main(["convert", source, out, "--adapter=adapter", "--quiet", *options]) == 1
        assert set(folder.rglob("*")) == before
        return capsys.readouterr().err

    return run


def test_settings_that_are_not_honoured_are_refused(refusal):
    prepare()
    path = Path("adapter/adapter_config.json")
    settings = json.loads(path.read_text())
    for name, value in {
        "peft_type": "IA3",
        "init_lora_weights": "pissa",
        "layer_replication": [[0, 1], [0, 1]],
        "alora_invocation_tokens": [5],
        "use_qalora": True,
        "kasa_config": {"beta": 1},
        "use_a_later_invention": True,
    }.items():
        path.write_text(json.dumps(settings | {name: value}))
        assert f"its {name}" in refusal()
    path.write_text(json.dumps(settings | {"r": "four"}))
    assert "Cannot merge 'adapter' into 'base'" in refusal()
    path.write_text(json.dumps(settings | {"a_later_option": None}), "utf-16")
    shutil.copyfile("base/config.json", "adapter/config.json")
    shutil.copyfile("base/model.safetensors", "adapter/model.safetensors")
    assert "is or holds the source model" in refusal("--force", out="adapter")
    path.unlink()
    assert "has no adapter_config.json" in refusal()


def test_a_damaged_adapter_is_refused_by_its_tensors_name(refusal):
    prepare(**ATTENTION, modules_to_save=["lm_head"])
    whole, a = safetensors.torch.load_file(WEIGHTS), f"{Q}.lora_A.weight"
    for change, cause in [
        ({a: None}, f"it lacks '{Q}.lora_A"),
        ({"base_model.model.lm_head.weight": None}, "it lacks 'base_model.model.lm_head.weight'"),
        ({a: whole[a] * torch.nan}, f"'{a}' holds NaN"),
        ({"base_model.model.score.weight": torch.ones(2)}, "no place for 'base_model.model.score"),
    ]:
        kept = {name: tensor for name, tensor in (whole | change).items() if tensor is not None}
        safetensors.torch.save_file(kept, WEIGHTS)
        assert cause in refusal()
    Path(WEIGHTS).write_bytes(Path(WEIGHTS).read_bytes()[:-9])
    assert "'adapter_model.safetensors' is truncated" in refusal()
    Path(WEIGHTS).unlink()
    torch.save(whole, "adapter/adapter_model.bin")
    assert "--allow-pickle" in refusal()


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("untied", {"hidden_size": 32}, "has shape (4, 64), but the model needs (4, 32)"),
        ("untied", {"num_hidden_layers": 2}, "it lacks"),
        ("gpt2", {}, "has no place for"),
    ],
)
def test_an_adapter_for_another_model_is_refused(refusal, kind, changes, cause):
    prepare()
    saved(kind, "other", **changes)
    error = refusal(source="other")
    assert cause in error
    assert "self_attn.q_proj.lora_A" in error


def test_merges_that_have_no_result_are_refused(refusal):
    prepare(**LINEAR)
    assert main(["convert", "base", "packed", "--quiet"]) == 0
    assert "would leave all weights unquantized" in refusal(source="packed")
    prepare(**ATTENTION, lora_bias=True)
    assert "has no bias" in refusal()
    prepare("t5", target_modules=["lm_head"])
    assert "only some of the tied weights" in refusal()
