# ruff: noqa: F811
"""convert's --self-calibrate, --bits, --scheme-file and --distill."""

import json
from pathlib import Path

import pytest
import torch
from test_command import TEXT, command, folder, plain  # noqa: F401 (fixtures)
from tiny_models import assert_same_bits, quantized, saved, tokenizer

from fewbits.fp_quant import evaluate, quantize_model
from fewbits.fp_quant._cli.data.windows import written_windows
from fewbits.fp_quant._quality import distill
from fewbits.fp_quant.hf import load_pretrained

CALIBRATE = "--calibrate=text", "--windows=4"


def test_self_calibration_is_calibration_on_the_models_own_samples(command):
    command("convert", "plain", "out", "--self-calibrate", "--windows=3")
    windows = written_windows(expected := plain(), tokenizer(), 3, quiet=True)
    quantize_model(expected, "nvfp4", calibration=windows.split(1), progress=False)
    assert_same_bits(load_pretrained("out"), expected)
    saved("bert", "bert")
    assert "cannot write its own text" in command("convert", "bert", "o", "--bits=6", code=1)


@pytest.mark.parametrize("kind", ["untied", "mixtral"])
def test_a_choice_fits_keeps_groups_together_and_can_be_handed_back(kind, command):
    saved(kind, kind, num_hidden_layers=3)
    result = command("convert", kind, "out", "--bits=5.5", *CALIBRATE, "--json")
    model, choice = load_pretrained("out"), result["choice"]
    weights = quantized(model)
    assert choice == {name: str(weight.scheme) for name, weight in weights.items()}
    bits = 8 * sum(w.nbytes for w in weights.values()) / sum(w.numel() for w in weights.values())
    assert 5.1 < bits <= 5.5
    for first, other in ("k_p", "q_p"), ("v_p", "q_p"), (".up", ".gate"), ("s.down", "s.gate_up"):
        assert all(choice[name] == choice[name.replace(first, other)] for name in choice)
    command("convert", kind, "again", "--scheme-file=out/schemes.json", *CALIBRATE)
    assert_same_bits(load_pretrained("again"), model)
    first, second, *_ = choice
    Path("edited").write_text(json.dumps(choice | {first: None, second: "mxfp8"}), "utf-16")
    command("convert", kind, "again", "--scheme-file=edited", "--force")
    edited = quantized(load_pretrained("again"))
    assert (first in edited, str(edited[second].scheme)) == (False, "mxfp8")


def test_plain_schemes_are_the_candidates_and_patterns_are_obeyed(command):
    saved("llama", "deep", num_hidden_layers=3)
    schemes = "--scheme=mxfp4", "--scheme=mxfp8", "--scheme=q_proj=mxfp6", "--scheme=lm_head=mxfp6"
    lines = command("convert", "deep", "out", "--bits=6", *schemes, *CALIBRATE).splitlines()
    assert ["mxfp6", "model.layers.{0-2}.self_attn.v_proj.weight"] in map(str.split, lines)
    (row,) = command("eval", "deep", "out", "--windows=1", "--json")["models"]
    assert 5.7 < row["bits"] <= 6
    weights = quantized(load_pretrained("out"))
    assert {str(weight.scheme) for weight in weights.values()} == {"mxfp4", "mxfp6", "mxfp8"}
    assert "at least 4.5" in command("convert", "deep", "o", "--bits=4.5", code=1)
    assert "quantized already" in command("convert", "out", "o", "--bits=6", code=1)


@pytest.mark.parametrize(
    ("kind", "dtype", "extra"),
    [
        ("llama", torch.bfloat16, ["--format=compressed-tensors", "--activations=nvfp4"]),
        ("mixtral", torch.float32, ["--bits=5"]),
    ],
)
def test_distillation_writes_the_weights_that_it_scored(kind, dtype, extra, command):
    saved(kind, kind, dtype, initializer_range=0.1)
    Path("text").write_text(TEXT * 6)
    options = *CALIBRATE, *extra, "--distill=8", "--json"
    scores = command("convert", kind, "out", *options)["held_out_kl"]
    assert scores["distilled"] < scores["calibrated"]
    held_out = torch.tensor(tokenizer()(TEXT * 6).input_ids[20 * 48 : 24 * 48]).view(4, 1, 48)
    original, model = (load_pretrained(name, dtype=torch.float32) for name in (kind, "out"))
    assert evaluate(original, model, held_out.unbind()).kl == pytest.approx(scores["distilled"])
    assert torch.equal(model.lm_head.weight, original.lm_head.weight)
    command("convert", kind, "again", *options)
    for path in Path("out").iterdir():
        assert path.read_bytes() == Path("again", path.name).read_bytes()


def test_a_distillation_that_does_harm_is_dropped(command, monkeypatch):
    monkeypatch.setattr(distill, "WEIGHT_RATE", 100)
    scores = command("convert", "plain", "out", *CALIBRATE, "--distill=2", "--json")["held_out_kl"]
    assert scores["distilled"] == scores["calibrated"]
    command("convert", "plain", "calibrated", "--calibrate=text", "--windows=2")
    assert_same_bits(load_pretrained("out"), load_pretrained("calibrated"))


def test_distillation_calibrates_on_all_the_text_that_it_does_not_hold_out(command):
    Path("text").write_text(TEXT * 6)
    whole = len(tokenizer()(TEXT * 6).input_ids) // 48
    result = command("convert", "plain", "out", "--calibrate=text", "--distill=1", "--json")
    assert result["calibration_tokens"] == 48 * min(whole - 4, 160) > 48 * 20
