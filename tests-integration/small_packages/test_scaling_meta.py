"""scaling-meta against torchao, with transformers, and with its siblings."""

import argparse
import copy
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from fewbits.fp_quant import quantize_model
from fewbits.kernels import cast_fp8
from fewbits.kernels._shared.blackwell import swizzled
from fewbits.meta_init import init_meta_context, materialize_module
from fewbits.scaling_meta import AdamW, Float8Linear, HealthMonitor, convert, report, revert
from fewbits.scaling_meta._linear.recipes import RECIPES

EXAMPLE = Path(__file__).parents[2] / "packages" / "scaling-meta" / "examples" / "train.py"
assert_bitwise = partial(torch.testing.assert_close, rtol=0, atol=0)


def spread(*shape):
    return torch.randn(shape) * torch.randn(shape).exp() ** 3


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("recipe", ["current", "rowwise"])
@pytest.mark.parametrize("role", ["input", "ograd"])
def test_scales_and_codes_are_torchaos_bitwise(recipe, role):
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import LinearMMConfig

    x, scheme = spread(70, 200), getattr(RECIPES[recipe], role)
    dtype = torch.float8_e5m2 if (recipe, role) == ("current", "ograd") else torch.float8_e4m3fn
    axis = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": -1}
    for ours, source in zip(cast_fp8(x, scheme, transposed=True), (x, x.T), strict=False):
        options = axis if recipe == "rowwise" else {}
        theirs = hp_tensor_to_float8_dynamic(
            source, dtype, LinearMMConfig(), round_scales_to_power_of_2=True, **options
        )
        assert torch.equal(ours.codes, theirs._data.view(torch.uint8))
        assert torch.equal(1 / ours.scales.flatten(), theirs._scale.flatten())


def test_mxfp8_codes_scales_and_their_layout_are_torchaos_bitwise():
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.utils import to_blocked

    x = spread(256, 384)
    ours = cast_fp8(x, RECIPES["mxfp8"].input)[0]
    scales, codes = to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
    assert torch.equal(ours.codes, codes.view(torch.uint8))
    assert torch.equal(ours.scales, scales.view(torch.uint8))
    assert torch.equal(swizzled(ours.scales).view(torch.uint8), to_blocked(ours.scales))


@pytest.mark.parametrize(("recipe", "peer"), [("current", "tensorwise"), ("rowwise", "rowwise")])
def test_outputs_and_gradients_are_torchaos_up_to_the_order_of_sums(recipe, peer):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name(peer)
    for switch in "emulate", "round_scales_to_power_of_2":
        object.__setattr__(config, switch, True)
    plain, results = nn.Sequential(nn.Linear(64, 48)), []
    x, grad = torch.randn(32, 64), torch.randn(32, 48)
    for change in (
        partial(convert, recipe=recipe),
        partial(convert_to_float8_training, config=config),
    ):
        model, given = change(copy.deepcopy(plain)), x.clone().requires_grad_()
        (out := model(given)).backward(grad)
        results.append([out, given.grad, model[0].weight.grad, model[0].bias.grad])
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)


@pytest.mark.parametrize("recipe", [name for name in RECIPES if "-no-" not in name])
def test_conv1d_is_the_linear_layer_with_its_weight_transposed(recipe, device):
    conv, linear = Conv1D(140, 40).to(device), nn.Linear(40, 140, device=device)
    linear.load_state_dict({"weight": conv.weight.T, "bias": conv.bias})
    x, results = torch.randn(2, 5, 40, device=device), []
    for layer, turn in (convert(conv, recipe), torch.t), (convert(linear, recipe), torch.clone):
        given = x.clone().requires_grad_()
        (out := layer(given)).backward(x.repeat(1, 1, 4)[..., :140])
        results.append([out, given.grad, turn(layer.weight.grad)])
    torch.testing.assert_close(*results, rtol=0, atol=1e-2 if x.is_cuda else 1e-5)
    assert isinstance(conv, Float8Linear)
    assert not isinstance(conv, nn.Linear)
    assert type(revert(copy.deepcopy(conv))) is Conv1D


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": 16}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


def test_the_trainer_learns_and_resumes_bitwise(tmp_path):
    rows = (torch.arange(16)[:, None] + torch.arange(12)) % 16
    data, models = [{"input_ids": row, "labels": row} for row in rows], []
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=12,
        save_steps=6,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    for checkpoint in None, tmp_path / "checkpoint-6":
        model = convert(gpt2(), "delayed")
        optimizers = AdamW(model.parameters(), 1e-2), None
        trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)
        trainer.train(resume_from_checkpoint=checkpoint)
        models.append(model.eval())
    assert_bitwise(models[1].state_dict(), models[0].state_dict())
    assert model.lm_head.scaling_metas["ograd"].amax_counter == 24
    assert model(rows, labels=rows).loss < 0.8 * gpt2()(rows, labels=rows).loss
    assert model.lm_head.weight is model.transformer.wte.weight
    gpt2().load_state_dict(revert(model).state_dict(), strict=True)


def test_safetensors_saves_and_loads_the_scales(tmp_path):
    saved, loaded = (
        convert(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), "delayed") for _ in "ab"
    )
    saved(torch.randn(3, 4)).sum().backward()
    safetensors.torch.save_model(saved, tmp_path / "model")
    safetensors.torch.load_model(loaded, tmp_path / "model")
    assert_bitwise(loaded.state_dict(), saved.state_dict())


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
@pytest.mark.parametrize("inside", [False, True])
def test_a_deferred_model_that_is_converted_trains_as_the_eager_one_bitwise(inside, recipe):
    with init_meta_context():
        deferred = convert(gpt2(), recipe) if inside else gpt2()
    deferred = materialize_module(deferred if inside else convert(deferred, recipe))
    models, tokens = (deferred, convert(gpt2(), recipe)), torch.arange(8)[None]
    for model in models:
        torch.manual_seed(1)
        model(tokens, labels=tokens).loss.backward()
    assert_bitwise(*(model.state_dict() for model in models))


def test_quantized_layers_are_left_out():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    quantize_model(model, "nvfp4", skip=["1"])
    with pytest.warns(UserWarning, match=r"'0' \(its weight is a QuantizedTensor\)"):
        assert list(report(convert(model)).recipes) == ["1"]


def test_the_health_plot_keeps_names_as_text(tmp_path):
    model = convert(nn.ModuleDict({"_a$\\bad$<b>": nn.Linear(4, 4)}))
    with HealthMonitor(model) as health:
        model["_a$\\bad$<b>"](torch.randn(2, 4)).sum().backward()
    health.plot(tmp_path / "health.svg")
    assert "_a$\\bad$&lt;b&gt;" in (tmp_path / "health.svg").read_text()


def test_the_example_trains_every_run(tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text("Zürich lies on a lake.\n" * 60, "utf-16", newline="\r\n")
    plot = tmp_path / "curves.png"
    options = "--text", str(tmp_path / "text"), "--steps=3", f"--plot={plot}", "--device=cpu"
    monkeypatch.setattr(sys, "argv", ["train", *options])
    example = runpy.run_path(EXAMPLE, run_name="__main__")
    losses = [float(n) for n in re.findall(r"^\| \w+ \| ([\d.]+) ", capsys.readouterr().out, re.M)]
    assert losses == pytest.approx([losses[0]] * 7, rel=0.02)
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert (
        bytes(example["bytes_of"](options[1]).tolist())
        .decode()
        .startswith("Zürich lies on a lake.\nZ")
    )
    plot.write_bytes("Zürich".encode("cp1252"))
    with pytest.raises(argparse.ArgumentTypeError, match="save it as UTF-8"):
        example["bytes_of"](plot)


def test_the_benchmark_of_losses_carries_on_from_its_finished_runs(tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text("Zürich lies on a lake.\n" * 60, "utf-8")
    options = f"--text={tmp_path / 'text'}", f"--out={tmp_path}", "--steps=2", "--seeds=1"
    monkeypatch.setattr(sys, "argv", ["losses", *options, "--recipes", "nvfp4"])
    tables = []
    for _ in range(2):
        runpy.run_path(EXAMPLE.parents[1] / "benchmarks" / "losses.py", run_name="__main__")
        tables.append(capsys.readouterr().out)
        monkeypatch.setattr(transformers.LlamaModel, "forward", None)
    assert tables[0] == tables[1]
    baseline, ours = map(float, re.findall(r"^\| \w+ \| ([\d.]+) ", tables[0], re.M))
    assert baseline != ours == pytest.approx(baseline, rel=0.1)
    assert (tmp_path / "llama-losses.png").read_bytes().startswith(b"\x89PNG")
