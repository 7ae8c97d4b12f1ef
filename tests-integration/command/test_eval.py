"""fewbits-quant eval."""

import json
import re
from pathlib import Path

import pytest
import transformers as hf
from test_command import WINDOWS, command, folder, plain  # noqa: F401 (fixtures)
from tiny_models import build, saved, tokenizer

from fewbits.fp_quant import evaluate


def test_several_models_are_measured_as_evaluate_does(command):  # noqa: F811
    command("convert", "plain", "four$", "--scheme=mxfp4")
    command("convert", "plain", "eight", "--scheme=mxfp8")
    arguments = "eval", "plain", "four$", "eight", "--text=text", "--windows=3"
    result = command(*arguments, "--json", "--plot=a.svg")
    four, eight = result["models"]
    model = hf.AutoModelForCausalLM.from_pretrained("four$")
    expected = evaluate(plain(), model, WINDOWS[:3].split(1))
    for name in "kl", "kl_error", "top1_agreement", "perplexity", "perplexity_error", "tokens":
        assert four[name] == pytest.approx(getattr(expected, name))
    assert result["original"]["perplexity"] == pytest.approx(expected.original_perplexity)
    assert (four["model"], four["bits"], eight["bits"]) == ("four$", 4.25, 8.25)
    assert 0 < eight["kl"] < four["kl"]
    assert "Top-1 agreement" in Path("a.svg").read_text()
    shown = re.findall(r"[48]\.25 +(\S+) \+- (\S+)", command(*arguments))
    for row, (value, error) in zip((four, eight), shown, strict=True):
        assert float(value) == pytest.approx(row["kl"], abs=row["kl_error"] / 2)
        assert float(error) == pytest.approx(row["kl_error"], rel=0.5)


def test_a_tiny_divergence_is_not_shown_as_zero(command):  # noqa: F811
    saved("llama", "flat")
    command("convert", "flat", "out", "--scheme=fp8")
    row = command("eval", "flat", "out", "--windows=4").splitlines()[2]
    value, error = re.search(r"(\S+) \+- (\S+)", row).groups()
    assert 0 < float(error) < float(value) < 5e-5


def test_a_model_without_logits_gets_a_cosine(command):  # noqa: F811
    build("llama").model.save_pretrained("bare")
    tokenizer().save_pretrained("bare")
    command("convert", "bare", "out")
    (row,) = command("eval", "bare", "out", "--windows=1", "--json")["models"]
    assert (row["kl"], row["cosine_error"]) == (None, None)
    assert 0.9 < row["cosine"] < 1
    assert "is a LlamaModel" in command("eval", "plain", "bare", code=1)


def test_another_vocabulary_of_the_same_size_is_refused(command):  # noqa: F811
    saved("llama", "other")
    settings = json.loads(Path("other/tokenizer.json").read_text())
    tokens = settings["model"]["vocab"]
    tokens["a"], tokens["b"] = tokens["b"], tokens["a"]
    Path("other/tokenizer.json").write_text(json.dumps(settings))
    assert "The token 'a' is number 70 in one and 69" in command("eval", "plain", "other", code=1)
