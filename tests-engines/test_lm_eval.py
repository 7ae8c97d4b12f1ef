"""The documented lm-evaluation-harness command, against log-likelihoods computed here."""

import json
import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from tiny_models import saved, tokenizer

from fewbits.fp_quant import dequantize_model, quantize_model
from fewbits.fp_quant._cli.main import main

PAGE = Path(__file__).parents[1] / "docs" / "command.md"
TEXTS = ["How vexingly quick daft zebras jump!", "The five boxing wizards jump quickly.", "Hello"]


def block(language, word):
    blocks = re.findall(f"```{language}\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    (found,) = (text for text in blocks if word in text)
    return found


@torch.no_grad()
def bits_per_byte(model):
    """The harness starts each text with the end-of-text token, which is 0."""
    total = 0.0
    for text in TEXTS:
        tokens = torch.tensor([[0, *tokenizer()(text).input_ids]])
        total += float(model(tokens, labels=tokens).loss) * len(text)
    return total / math.log(2) / sum(map(len, TEXTS))


def test_the_harness_scores_the_quantized_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("llama", "plain", initializer_range=0.3)
    assert main(["convert", "plain", "smol", "--quiet"]) == 0
    Path("tasks").mkdir()
    Path("tasks/my_text.yaml").write_text(block("yaml", "my_text"))
    Path("my_text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))

    python, *arguments = shlex.split(block("sh", "lm_eval").replace("\\\n", " "))
    assert python == "python"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    subprocess.run([sys.executable, *arguments], check=True, env=os.environ | offline)
    (report,) = Path("scores").rglob("results_*.json")
    score = json.loads(report.read_text())["results"]["my_text"]["bits_per_byte,none"]

    model = hf.AutoModelForCausalLM.from_pretrained("plain")
    assert score != pytest.approx(bits_per_byte(model), rel=1e-3)
    quantize_model(model, "nvfp4", progress=False)
    dequantize_model(model)  # so that none of our kernels takes part
    assert score == pytest.approx(bits_per_byte(model), rel=1e-5)
