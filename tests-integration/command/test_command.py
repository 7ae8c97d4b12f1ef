"""fewbits-quant, on tiny models, against transformers used directly."""

import json
import shutil
import weakref
from pathlib import Path
from xml.etree import ElementTree

import pytest
import safetensors.torch
import torch
import transformers as hf
from tiny_models import assert_same_bits, build, quantized, saved, tokenizer

from fewbits.fp_quant import quantize_model
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant._io.folder import files, reader, writer
from fewbits.fp_quant.hf import load_pretrained
from fewbits.kernels import PackedMatrix
from fewbits.kernels._decoder import Decoder

TEXT = "How vexingly quick daft zebras jump! The five boxing wizards jump quickly. " * 3
WINDOWS = torch.tensor(tokenizer()(TEXT).input_ids[: 4 * 48]).view(4, 48)
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("llama", "plain", initializer_range=0.2)
    (tmp_path / "text").write_text(TEXT, "utf-16")
    return tmp_path


@pytest.fixture
def command(capsys):
    def run(*arguments, code=0):
        capsys.readouterr()
        assert main([*arguments, "--quiet"]) == code
        out, err = capsys.readouterr()
        return err if code else json.loads(out) if "--json" in arguments else out

    return run


def plain():
    return hf.AutoModelForCausalLM.from_pretrained("plain")


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def edit_weights(change):
    weights = safetensors.torch.load_file("plain/model.safetensors")
    change(weights)
    safetensors.torch.save_file(weights, "plain/model.safetensors")


def test_convert_takes_patterns_and_copies_the_other_files(command, folder):
    options = "--scheme=mxfp4", "--scheme=lm_head=fp8", "--skip=mlp", "--json"
    result = command("convert", "plain", "out", *options)
    expected = plain()
    quantize_model(expected, {"lm_head": "fp8", "*": "mxfp4"}, skip="mlp", progress=False)
    assert_same_bits(hf.AutoModelForCausalLM.from_pretrained("out"), expected)
    assert result["schemes"] == {"fp8": 1, "mxfp4": 4}
    assert result["bytes"] == command("inspect", "out", "--json")["bytes"]
    copied = {p.name for p in folder.glob("plain/*")}
    assert {p.name for p in folder.glob("out/*")} == copied | {"README.md"}
    for name in "tokenizer.json", "tokenizer_config.json", "generation_config.json":
        assert (folder / "out" / name).read_bytes() == (folder / "plain" / name).read_bytes()


@pytest.mark.parametrize("kind", ["llama", "mixtral", "t5"])
def test_calibrating_gives_the_bits_of_quantize_model(kind, command):
    architecture = saved(kind, kind, max_position_embeddings=48)
    result = command("convert", kind, "out", "--calibrate=text", "--windows=4", "--json")
    expected, rounded = architecture.from_pretrained(kind), architecture.from_pretrained(kind)
    extra = ["decoder_input_ids"] * (kind == "t5")
    inputs = [dict.fromkeys(["input_ids", *extra], row[None]) for row in WINDOWS]
    quantize_model(expected, "nvfp4", calibration=inputs, progress=False)
    quantize_model(rounded, "nvfp4", progress=False)
    assert_same_bits(load_pretrained("out"), expected)
    assert not all(map(torch.equal, quantized(expected).values(), quantized(rounded).values()))
    assert result["calibration_tokens"] == 4 * 48


def test_convert_lets_go_of_each_weight_and_shard(command, folder, monkeypatch):
    build("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=4).save_pretrained(
        "big", max_shard_size="5MB"
    )
    seen, held, read = [], [], reader.Checkpoint.read

    def watch(checkpoint, name):
        held.append(sum(reference() is not None for reference in seen))
        tensor = read(checkpoint, name)
        seen.extend([weakref.ref(tensor)] * ("_proj" in name))
        return tensor

    monkeypatch.setattr(reader.Checkpoint, "read", watch)
    command("convert", "big", "out", "--scheme=fp8", "--shard-mb=1")
    assert (len(seen), max(held)) == (28, 1)
    sizes = [path.stat().st_size for path in folder.glob("out/*.safetensors")]
    assert len(sizes) >= 4
    assert max(sizes) < 1.02e6
    assert len(quantized(hf.AutoModelForCausalLM.from_pretrained("out"))) == 28


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: weights[UP].fill_(torch.inf), "up_proj.weight' holds 6144 infinite"),
        (lambda weights: weights.pop(UP), "lacks 1 of the weights"),
        (lambda weights: weights.update({UP: torch.ones(3, 64)}), "has shape (3, 64)"),
    ],
)
def test_a_faulty_model_is_named_and_the_old_result_stays(change, cause, command, folder):
    command("convert", "plain", "out")
    edit_weights(change)
    before = snapshot(folder)
    assert cause in command("convert", "plain", "out", "--force", code=1)
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("config.json", '"silu"', '"SILU"', "config.json of 'plain': KeyError: 'SILU'"),
        ("config.json", '"LlamaForCausalLM"', '"pipeline"', "no architecture 'pipeline'"),
        ("tokenizer.json", '"BPE"', '"none"', "tokenizer of 'plain'"),
    ],
)
def test_a_bad_setting_is_named(name, old, new, cause, command, folder):
    path = folder / "plain" / name
    path.write_text(path.read_text().replace(old, new))
    assert cause in command("generate", "plain", "Hi", code=1)


def test_a_config_cannot_ask_for_a_downloaded_kernel(folder):
    path = folder / "plain" / "config.json"
    path.write_text(path.read_text().replace("{", '{"attn_implementation": "nobody/kernel",', 1))
    assert load_pretrained("plain").config._attn_implementation == "sdpa"


def test_only_force_replaces_a_result_and_nothing_replaces_the_source(command, folder):
    command("convert", "plain", "out")
    before = snapshot(folder)
    assert "--force" in command("convert", "plain", "out", code=1)
    assert "source model" in command("convert", "plain", "plain", "--force", code=1)
    assert "quantized already" in command("convert", "out", "twice", "--scheme=fp8", code=1)
    assert "matches no parameter" in command("convert", "plain", "new", "--skip=nope", code=1)
    assert snapshot(folder) == before
    assert command("convert", "plain", "out", "--force", "--scheme=fp8", "--json")["schemes"] == {
        "fp8": 7
    }
    assert snapshot(folder).keys() == before.keys()


def test_pickles_are_read_only_when_asked(command, folder):
    expected = plain()
    torch.save(expected.state_dict(), "plain/pytorch_model.bin")
    quantize_model(expected, "nvfp4", progress=False)
    (folder / "plain" / "model.safetensors").unlink()
    for arguments in ["convert", "plain", "out"], ["generate", "plain", "Hi"], ["inspect", "plain"]:
        assert "--allow-pickle" in command(*arguments, code=1)
    command("convert", "plain", "out", "--allow-pickle")
    assert_same_bits(load_pretrained("out"), expected)


def test_a_tied_head_that_is_stored_twice_is_calibrated_once_and_stays_tied(command):
    edit_weights(lambda w: w.update({"lm_head.weight": w["model.embed_tokens.weight"].clone()}))
    command("convert", "plain", "out", "--scheme=lm_head=mxfp4", "--calibrate=text", "--windows=4")
    model, expected = hf.AutoModelForCausalLM.from_pretrained("out"), plain()
    quantize_model(expected, {"lm_head": "mxfp4"}, calibration=WINDOWS.split(1), progress=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_bits(model, expected)


def test_only_the_indexed_shards_of_one_commit_are_downloaded(command, folder, monkeypatch):
    build("llama").save_pretrained("hub", max_shard_size="50KB")
    wanted = {path.name for path in folder.glob("hub/*")}
    for other in "consolidated.safetensors", "pytorch_model.bin":
        (folder / "hub" / other).touch()
    (folder / "abc123").mkdir()

    def download(name, allow_patterns, revision=None):
        assert revision == ("abc123" if any(folder.glob("abc123/*")) else None)
        for path in (path for each in allow_patterns for path in folder.glob(f"hub/{each}")):
            shutil.copy(path, "abc123")
        return str(folder / "abc123")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert command("convert", "someone/model", "out", "--json")["schemes"] == {"nvfp4": 7}
    assert {path.name for path in folder.glob("abc123/*")} == wanted


def test_a_models_own_code_runs_only_when_asked(command, folder, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(folder / "modules"))
    monkeypatch.syspath_prepend(folder / "modules")
    (folder / "plain" / "own.py").write_text(
        f"import transformers\nopen({str(folder / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads((folder / "plain" / "config.json").read_text())
    config |= {"model_type": "own", "architectures": ["Own"]}
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    (folder / "plain" / "config.json").write_text(json.dumps(config))
    for arguments in ["convert", "plain", "out"], ["generate", "plain", "Hi"], ["compare", "plain"]:
        assert "--trust-remote-code" in command(*arguments, code=1)
    assert not (folder / "ran").exists()
    command("convert", "plain", "out", "--trust-remote-code")
    assert (folder / "ran").exists()
    options = "--trust-remote-code", "--max-tokens=2", "--json"
    assert command("generate", "out", "Hi", *options)["new_tokens"] == 2


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_generate_streams_what_transformers_generates(kind, command, device):
    architecture = saved(kind, kind)
    command("convert", kind, "out")
    model, inputs = architecture.from_pretrained("out").to(device), tokenizer()("Hi").input_ids
    tokens = model.generate(torch.tensor([inputs], device=device), max_new_tokens=9)[0, -9:]
    expected = tokenizer().decode(tokens, skip_special_tokens=True)
    options = "generate", "out", "Hi", "--max-tokens=9", f"--device={device}"
    assert command(*options) == expected + "\n"
    assert command(*options, "--json") == {"text": expected, "prompt_tokens": 2, "new_tokens": 9}


def test_generate_is_native_unless_exact_and_rounds_inputs_on_request(command, monkeypatch):
    seen, run = [], Decoder.run

    def noting(decoder, *arguments):
        if isinstance((query := decoder._ops[1].query).matrix, PackedMatrix):  # not the trial
            seen.append(query.activations)
        return run(decoder, *arguments)

    monkeypatch.setattr(Decoder, "run", noting)
    command("convert", "plain", "out")
    for options in [], ["--activations=int8"], ["--exact"]:
        command("generate", "out", "Hi", "--max-tokens=2", *options)
    assert seen == [None, None, "int8", "int8"]
    assert "quantized" in command("generate", "plain", "Hi", "--activations=int8", code=1)


def test_generate_uses_the_chat_template_and_stays_within_the_context(command, folder):
    (folder / "plain" / "chat_template.jinja").write_text("<<{{ messages[0].content }}>>")
    assert command("generate", "plain", "{{7}}", "--json")["prompt_tokens"] == 9
    result = command("generate", "plain", "x" * 45, "--raw", "--temperature=2", "--json")
    assert result["prompt_tokens"] == 45
    assert 1 <= result["new_tokens"] <= 3
    assert "context is 48" in command("generate", "plain", "x" * 48, code=1)
    assert "empty" in command("generate", "plain", "", "--raw", code=1)


def test_generated_control_characters_are_escaped(command, folder):
    escape = tokenizer().convert_tokens_to_ids("\x1b")
    hf.GenerationConfig(forced_eos_token_id=escape).save_pretrained("plain")
    assert command("generate", "plain", "Hi", "--max-tokens=1") == "\\x1b\n"


def test_compare_agrees_with_transformers_loss_and_torchs_divergence(command, folder):
    (folder / "plain").rename("$x_$ <b>")
    options = "compare", "$x_$ <b>", "--text=text", "--scheme=mxfp4", "--plot=plot.svg"
    original, row = command(*options, "--json")["schemes"]
    model = hf.AutoModelForCausalLM.from_pretrained("$x_$ <b>").requires_grad_(False)
    before = model(WINDOWS, labels=WINDOWS)
    report = quantize_model(model, "mxfp4", progress=False)
    after = model(WINDOWS, labels=WINDOWS)
    p, q = (torch.distributions.Categorical(logits=out.logits[:, :-1]) for out in (before, after))
    assert original["perplexity"] == pytest.approx(before.loss.exp().item(), rel=1e-4)
    assert row["perplexity"] == pytest.approx(after.loss.exp().item(), rel=1e-4)
    divergence = torch.distributions.kl_divergence(p, q).mean().item()
    assert row["kl_divergence"] == pytest.approx(divergence, rel=1e-4)
    assert original["bytes"] - row["bytes"] == report.original_nbytes - report.packed_nbytes
    assert ElementTree.parse("plot.svg").getroot().tag.endswith("svg")
    assert "--force" in command(*options, code=1)
    assert f"{row['perplexity']:.2f}" in command(*options, "--force")


def test_a_model_of_the_wrong_kind_is_refused(command, folder):
    saved("vit", "vit")
    build("llama").save_pretrained("bare")
    assert "does not generate" in command("generate", "vit", "Hi", code=1)
    assert "causal language model" in command("compare", "vit", code=1)
    assert "does not read text" in command("convert", "vit", "out", "--calibrate=text", code=1)
    assert "tokenizer" in command("generate", "bare", "Hi", code=1)


def edit_config(**changes):
    config = files.read_json(Path("plain/config.json"))
    writer.write_json(Path("plain/config.json"), config | changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": None}, "must list the class"),
        ({"architectures": ["LLaMAForCausalLM"]}, 'Correct "architectures"'),
        ({"transformers_weights": "tuned.safetensors"}, "names 'tuned.safetensors' as its weights"),
    ],
)
def test_a_config_that_leaves_the_class_or_weights_in_doubt_is_refused(changes, cause, command):
    edit_config(**changes)
    assert cause in command("convert", "plain", "out", code=1)


def test_the_sources_name_for_its_weights_is_not_passed_on(command, folder):
    edit_config(transformers_weights="model.safetensors")
    command("convert", "plain", "out")
    assert "transformers_weights" not in files.read_json(folder / "out" / "config.json")


def test_an_adapter_beside_the_weights_is_not_ignored(command, folder):
    (folder / "plain" / "adapter_config.json").write_text("{}")
    assert "holds a PEFT adapter" in command("convert", "plain", "out", code=1)


def test_numbered_folders_are_copied_and_training_checkpoints_are_not(command, folder):
    kept = {"1_Pooling/config.json", "2_Dense/model.safetensors"}
    for name in *kept, "checkpoint-5/config.json":
        (folder / "plain" / name).parent.mkdir()
        (folder / "plain" / name).write_text("{}")
    command("convert", "plain", "out")
    assert {p.relative_to(folder / "out").as_posix() for p in folder.glob("out/*/*")} == kept


@pytest.mark.filterwarnings("always")
def test_a_truncated_tokenizer_draws_a_warning(folder, capsys):
    (folder / "plain" / "tokenizer.json").write_text('{"version": ')
    assert main(["convert", "plain", "out", "--quiet"]) == 0
    assert "warning: tokenizer.json is copied, but cannot be loaded" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_transformers_cannot_decode_names_the_cause(encoding, command, folder):
    config = folder / "plain" / "config.json"
    config.write_text(config.read_text(), encoding)
    assert "without a byte order mark" in command("convert", "plain", "out", code=1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["convert", "plain", "out", "--scheme=fp8", "--scheme=nvfp4"], "given twice"),
        (["convert", "plain", "out", "--skip=*"], "no weight left"),
        (["convert", "plain", "out", "--calibrate=letter"], "at least two tokens"),
        (["compare", "plain", "--plot=plot.gif"], "must end in .png"),
        (["compare", "plain", "--plot=missing/plot.png"], "'missing' does not exist"),
        (["generate", "plain", "\udcff"], "not valid text"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(arguments, cause, command, folder):
    (folder / "letter").write_text("a")
    before = snapshot(folder)
    assert cause in command(*arguments, code=1)
    assert snapshot(folder) == before


@pytest.mark.parametrize("temperature", ["-1", "inf", "warm"])
def test_a_bad_temperature_is_refused(temperature, capsys):
    with pytest.raises(SystemExit):
        main(["generate", "plain", "Hi", f"--temperature={temperature}"])
    assert "must be a number, 0 or more" in capsys.readouterr().err


def test_compare_needs_the_original_and_generate_a_tokenizer(command, folder):
    command("convert", "plain", "out")
    assert "quantized already" in command("compare", "out", code=1)
    saved("gpt2", "bare")
    for path in folder.glob("bare/tokenizer*"):
        path.unlink()
    assert "has no tokenizer" in command("generate", "bare", "Hi", code=1)


@pytest.mark.filterwarnings("always")
def test_too_little_calibration_text_causes_warnings(folder, capsys):
    saved("mixtral", "experts", num_local_experts=8, num_experts_per_tok=1)
    (folder / "short").write_text("ab")
    assert main(["convert", "experts", "out", "--calibrate=short", "--quiet"]) == 0
    warnings = capsys.readouterr().err
    assert "fills only 1 of the 20 windows" in warnings
    assert "not wholly calibrated" in warnings


def test_a_model_that_the_hub_does_not_serve_is_named(command, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("offline")

    monkeypatch.setattr("huggingface_hub.snapshot_download", unreachable)
    assert "'some/model' is not a folder, and the hub" in command("inspect", "some/model", code=1)


def test_a_tensor_that_is_stored_under_two_names_is_refused(command):
    edit_weights(lambda weights: weights.update({UP.removeprefix("model."): weights[UP] + 1}))
    assert f"two tensors that both become {UP!r}" in command("convert", "plain", "out", code=1)


def test_compressed_tensors_needs_whole_blocks(command):
    saved("llama", "odd", intermediate_size=40)
    error = command("convert", "odd", "out", "--format=compressed-tensors", code=1)
    assert "has 40 inputs, and compressed-tensors needs a multiple of 16" in error
