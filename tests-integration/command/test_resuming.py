# ruff: noqa: F811
"""convert --calibrate holds one block at a time, and continues a run that was cut off."""

import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import transformers as hf
from test_command import TEXT, UP, WINDOWS, command, edit_weights, folder, plain  # noqa: F401
from tiny_models import assert_same_bits, saved

from fewbits.fp_quant import quantize_model
from fewbits.fp_quant._calibration import loader, passes, streams
from fewbits.fp_quant._cli.fitting.journal import Journal
from fewbits.fp_quant._cli.fitting.samples import Samples
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant.hf import load_pretrained

CALIBRATE = "--calibrate=text", "--windows=2"
STATE = Path(".out.calibration")
KILLED_IN_THE_SECOND_BLOCK = """
import os, signal, sys
from fewbits.fp_quant._cli.fitting.samples import Samples
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant._io import tensor_file

def write(path, contents, write=tensor_file.write):
    write(path, contents)
    if "model.layers.1.mlp.gate_proj.weight" in contents.tensors:
        os.kill(os.getpid(), signal.SIGKILL)

tensor_file.write = write
main(sys.argv[1:])
"""


def files_of(name):
    return {path.name: path.read_bytes() for path in Path(name).iterdir()}


@pytest.fixture
def steps(monkeypatch):
    """Lists each step that is stored. The one with the number ``fail_at`` finds the disk full."""

    class Steps(list):
        fail_at = None

    def add(journal, weights, notes, add=Journal.add):
        if len(stored) == stored.fail_at:
            stored.fail_at = None
            raise OSError("No space left on device")
        stored.append(list(weights))
        add(journal, weights, notes)

    stored = Steps()
    monkeypatch.setattr(Journal, "add", add)
    return stored


def test_a_killed_run_continues_to_the_same_bytes(command, capsys):
    saved("llama", "deep", torch.bfloat16, num_hidden_layers=3)
    options = *CALIBRATE, "--activations=nvfp4"
    arguments = ["convert", "deep", "out", *options]
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THE_SECOND_BLOCK, *arguments])
    assert killed.returncode == -signal.SIGKILL
    assert main(arguments) == 0
    assert "Resuming after 11 of 21 weights" in capsys.readouterr().err
    command("convert", "deep", "whole", *options)
    assert files_of("out") == files_of("whole")
    assert not list(Path().glob("*.calibration"))


@pytest.mark.parametrize(
    ("kind", "depth", "fail_at"),
    [("mixtral", "num_hidden_layers", 4), ("t5", "num_layers", 11), ("gpt2", "n_layer", 8)],
)
def test_a_failed_run_repeats_no_step_and_gives_the_same_bytes(
    kind, depth, fail_at, command, steps
):
    saved(kind, kind, max_position_embeddings=48, **{depth: 2})
    options = *CALIBRATE, "--scheme=lm_head=fp8", "--scheme=nvfp4"
    command("convert", kind, "whole", *options)
    expected, steps[:], steps.fail_at = steps[:], [], fail_at
    assert "No space" in command("convert", kind, "out", *options, code=1)
    command("convert", kind, "out", *options)
    assert steps == expected
    assert files_of("out") == files_of("whole")


def test_a_run_that_gave_up_on_blocks_continues_without_them(command, steps, monkeypatch):
    def measure(self, position, measure=streams.Streams.measure):
        if self.stages[position] == ["model.layers.0.self_attn.o_proj.weight"]:
            raise ValueError("no chain")
        return measure(self, position)

    monkeypatch.setattr(streams.Streams, "measure", measure)
    monkeypatch.setattr(passes, "PASS_BYTES", 70_000)
    saved("llama", "deep", num_hidden_layers=2)
    command("convert", "deep", "whole", *CALIBRATE)
    steps[:], steps.fail_at = [], 2
    command("convert", "deep", "out", *CALIBRATE, code=1)
    command("convert", "deep", "out", *CALIBRATE)
    assert files_of("out") == files_of("whole")


@pytest.mark.parametrize("change", ["weights", "text", "scheme"])
def test_another_runs_weights_are_not_taken(change, command, steps, capsys):
    steps.fail_at = 2
    command("convert", "plain", "out", *CALIBRATE, code=1)
    options = [*CALIBRATE, *["--scheme=mxfp4"] * (change == "scheme")]
    if change == "weights":
        edit_weights(lambda weights: weights["model.layers.0.input_layernorm.weight"][:9].mul_(3))
    if change == "text":
        Path("text").write_text(TEXT.upper())
    assert main(["convert", "plain", "out", *options, "--quiet"]) == 0
    assert "starts from the beginning" in capsys.readouterr().err
    command("convert", "plain", "whole", *options)
    assert files_of("out") == files_of("whole")
    assert not STATE.exists()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("1.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        ("progress.json", lambda data: data[:20], "Cannot resume"),
        ("progress.json", lambda data: data.replace(b'"version": 1', b'"version": 2'), "version 2"),
    ],
)
def test_a_damaged_or_newer_state_is_refused_and_kept(name, damage, message, command, steps):
    steps.fail_at = 1
    command("convert", "plain", "out", *CALIBRATE, code=1)
    (path,) = STATE.glob(f"*/{name}")
    path.write_bytes(damage(path.read_bytes()))
    error = command("convert", "plain", "out", *CALIBRATE, code=1)
    assert message in error
    assert "Delete that folder" in error
    assert path.exists()


def test_one_block_is_in_memory_at_a_time_and_the_bits_are_the_whole_models(command, monkeypatch):
    architecture, alive, peaks = saved("llama", "deep", num_hidden_layers=4), [], []

    def take(self, model, *rest, take=loader.Loader.take):
        matrices = [p for p in model.model.layers.parameters() if p.ndim > 1]
        assert {p.untyped_storage().nbytes() for p in matrices} == {4}
        take(self, model, *rest)

    def put(slot, values, put=loader._put):
        if values.untyped_storage().nbytes() > 4:
            alive.append(weakref.ref(values.untyped_storage()))
        peaks.append(sum(ref() is not None for ref in alive))
        put(slot, values)

    monkeypatch.setattr(loader.Loader, "take", take)
    monkeypatch.setattr(loader, "_put", put)
    command("convert", "deep", "out", *CALIBRATE)
    assert (max(peaks), len(alive)) == (7, 2 * 4 * 7)  # once for the plan, and once to be solved
    expected = architecture.from_pretrained("deep")
    quantize_model(expected, "nvfp4", calibration=WINDOWS[:2].split(1), progress=False)
    assert_same_bits(load_pretrained("out"), expected)


@pytest.mark.parametrize("kind", ["gpt-oss", "bert", "t5"])
def test_blocks_are_also_loaded_in_the_checkpoints_dtype_as_on_a_gpu(kind, monkeypatch, capsys):
    monkeypatch.setattr(Samples, "_dtype", None)
    expected = saved(kind, kind, torch.bfloat16, max_position_embeddings=48).from_pretrained(kind)
    assert main(["convert", kind, "out", *CALIBRATE, "--quiet"]) == 0
    assert "all of it is loaded" not in capsys.readouterr().err
    keywords = ["input_ids", "decoder_input_ids"][: 1 + (kind == "t5")]
    inputs = [dict.fromkeys(keywords, row[None]) for row in WINDOWS[:2]]
    quantize_model(expected, "nvfp4", calibration=inputs, progress=False)
    assert_same_bits(load_pretrained("out"), expected)


def test_a_model_that_reads_a_blocks_weight_from_outside_is_loaded_whole(monkeypatch, capsys):
    def forward(self, input_ids, forward=hf.LlamaModel.forward, **options):
        options["inputs_embeds"] = (
            self.embed_tokens(input_ids) + self.layers[0].mlp.up_proj.weight[0]
        )
        return forward(self, **options)

    expected = plain()
    with monkeypatch.context() as patch:
        patch.setattr(hf.LlamaModel, "forward", forward)
        assert main(["convert", "plain", "out", *CALIBRATE, "--quiet"]) == 0
        quantize_model(expected, "nvfp4", calibration=WINDOWS[:2].split(1), progress=False)
    assert "all of it is loaded" in capsys.readouterr().err
    assert_same_bits(load_pretrained("out"), expected)


def test_a_weight_with_nan_is_named_before_any_work(command):
    edit_weights(lambda weights: weights[UP][0].fill_(torch.nan))
    assert f"--skip {UP}" in command("convert", "plain", "out", *CALIBRATE, code=1)
    assert not STATE.exists()
