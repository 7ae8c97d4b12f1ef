"""Damaged transformers folders, and the harness that all the fuzz tests rely on."""

import contextlib
import io
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers as hf
from damage import damaged_json, damaged_safetensors
from fuzzing import EXTRA_BYTES, fuzz, refused

from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant.hf import FewbitsConfig, load_pretrained

FOLDER = Path(__file__).parents[2] / "packages" / "fp-quant" / "tests" / "fixtures" / "folder-v1"
SETTINGS = {path.name: json.loads(path.read_text()) for path in FOLDER.glob("*config.json")}


@pytest.fixture
def folder(tmp_path):
    load_pretrained(FOLDER)  # so that its imports are not timed
    return shutil.copytree(FOLDER, tmp_path / "model")


def test_damaged_settings_load_or_are_refused(folder):
    def check(case):
        name = case.random.choice(["config.json"] * 5 + ["generation_config.json"])
        for each, settings in SETTINGS.items():
            text = damaged_json(case, settings) if each == name else json.dumps(settings)
            (folder / each).write_text(text)
        refused(lambda: load_pretrained(folder), str(folder))

    fuzz(check, 80)


def test_from_pretrained_refuses_a_damaged_shard_or_gives_the_same_values(folder):
    valid = {path: path.read_bytes() for path in sorted(folder.glob("*.safetensors"))}
    expected = hf.LlamaForCausalLM.from_pretrained(FOLDER).state_dict()

    def load_and_compare():
        state = hf.LlamaForCausalLM.from_pretrained(folder).state_dict()
        assert all(torch.equal(state[name], expected[name]) for name in expected)

    def check(case):
        shard = case.random.choice(list(valid))
        for path, data in (valid | {shard: damaged_safetensors(case, valid[shard])}).items():
            path.write_bytes(data)
        refused(load_and_compare, str(folder))

    fuzz(check, 40)


def test_convert_with_a_damaged_config_gives_a_whole_folder_or_none(folder):
    def check(case):
        (folder / "config.json").write_text(damaged_json(case, SETTINGS["config.json"]))
        shutil.rmtree(out := folder.with_name("out"), ignore_errors=True)
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            code = main(["convert", str(folder), str(out), "--quiet"])
        assert set(folder.parent.iterdir()) == ({folder} if code else {folder, out})
        assert str(folder) in errors.getvalue() if code else main(["inspect", str(out)]) == 0

    fuzz(check, 30)


def test_sizes_in_a_config_are_not_taken_for_counts(folder):
    sizes = {"head_layers": [4096, 2048], "n_tokens_per_layer": 8192, "width_of_experts": 20_000}
    (folder / "config.json").write_text(json.dumps(SETTINGS["config.json"] | sizes))
    assert load_pretrained(folder).config.head_layers == [4096, 2048]


@pytest.mark.parametrize(
    "change",
    [
        {"num_hidden_layers": 10**9},
        {"num_labels": 10**9},
        {"text_config": {"num_local_experts": 10**9}},
        {"depths": [2, 10**9]},
    ],
)
def test_a_count_past_its_limit_is_refused_before_the_model_is_built(folder, change):
    def check(_):
        assert refused(lambda: load_pretrained(folder), "over the limit")

    (folder / "config.json").write_text(json.dumps(SETTINGS["config.json"] | change))
    fuzz(check, 1)


def test_a_config_with_too_few_layers_draws_a_warning(folder):
    config = SETTINGS["config.json"] | {"num_hidden_layers": 0}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="no place for 9 of its tensors"):
        load_pretrained(folder)


def test_a_damaged_quantization_config():
    def check(case):
        try:
            stored = json.loads(damaged_json(case, SETTINGS["config.json"]["quantization_config"]))
        except (ValueError, RecursionError):
            return  # transformers would not have got this far
        if isinstance(stored, dict):
            refused(lambda: FewbitsConfig.from_dict(stored), "^Cannot use this quantization_")

    fuzz(check, 150)


def spin():
    while True:
        pass


def hide_an_allocation():
    try:
        torch.empty(2 * EXTRA_BYTES, dtype=torch.uint8)
    except RuntimeError:
        int("a clear error")


@pytest.mark.parametrize(
    ("reader", "report"),
    [
        (spin, "SIGXCPU"),
        (lambda: bytearray(2 * EXTRA_BYTES), "MemoryError"),
        (hide_an_allocation, "a clear error"),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), "SIGSEGV"),
        (lambda: {}["a clear error"], "KeyError"),
        (lambda: int("vague"), "vague"),
    ],
)
def test_the_harness_reports_each_kind_of_fault(reader, report):
    with pytest.raises(pytest.fail.Exception, match=report):
        fuzz(lambda _: refused(reader, "a clear error"), 1, cpu_seconds=1)
