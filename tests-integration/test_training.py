"""examples/train_llama.py under torchrun: across layouts and hosts, and killed.

FEWBITS_KILL_SWEEP=1 also kills a job at each file operation of a save, which takes minutes.
"""

import functools
import itertools
import os
import re
import shutil
from functools import partial

import pytest
import torch
import transformers
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from training_jobs import launch

from fewbits import fp_quant, rng_tracker

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="the example needs torch 2.8")

STEPS, MIDDLE = 12, 6
OPTIONS = f"--steps {STEPS} --save-every {MIDDLE} --log-every 1 --dtype float32".split()
# So much dropout lifts the effect of a wrong mask well above that of rounding.
OPTIONS += ["--layers=1", "--length=32", "--batch=8", "--lr=1e-3", "--dropout=0.5"]
# Relative. A first loss comes from equal weights. Later, FP8 codes that round the other way add up.
FIRST_LOSS_BOUND, LOSS_BOUND, NORM_BOUND = 1e-4, 1e-3, 1e-2
LAYOUTS = {"fsdp2": (2, 1), "tp2": (2, 2), "fsdp2xtp2": (4, 2), "fsdp2xtp4": (8, 4)}
assert_bitwise = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(scope="module", params=["cpu", "cuda:0"][: 1 + torch.cuda.is_available()])
def device(request):
    """A job takes as many GPUs as it has ranks, from the first on."""
    return request.param


@pytest.fixture(scope="module")
def run(device, tmp_path_factory):
    def run(ranks, tp, *options, out=None, start=None, **how):
        out = out or tmp_path_factory.mktemp("job") / "out"
        if start is not None:
            shutil.copytree(start, out / start.name)
        return launch(device, out, ranks, *OPTIONS, "--tp", tp, *options, **how)

    return run


@pytest.fixture(scope="module")
def unbroken(run):
    return functools.cache(lambda ranks, tp: run(ranks, tp).succeeded())


@pytest.fixture(scope="module")
def widest(device):
    """The layout with the most kinds of sharding that the machine can run."""
    ranks = 4 if device == "cpu" else torch.cuda.device_count()
    return (4, 2) if ranks >= 4 else (min(ranks, 2), 1)


def state_of(job, step=STEPS):
    """Every tensor of a checkpoint: weights, scales and moments."""
    dcp_to_torch_save(job.out / f"step-{step}", whole := job.notes / "whole.pt")
    state = torch.load(whole)
    return {"model": state["model"], "moments": state["optimizer"]["state"]}


def quantized_by(job):
    return (job.out / "nvfp4.safetensors").read_bytes()


def plain_llama():
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def gaps(job, control):
    """The largest relative differences of the loss and of the gradient norm."""
    theirs = torch.tensor([control.curve[step] for step in job.curve], dtype=torch.float64)
    return (torch.tensor(list(job.curve.values())) / theirs - 1).abs().amax(0).tolist()


def assert_follows(job, control, first):
    assert list(job.curve) == list(range(first, STEPS + 1))
    assert job.curve[first][0] == pytest.approx(control.curve[first][0], rel=FIRST_LOSS_BOUND)
    loss, norm = gaps(job, control)
    assert loss <= LOSS_BOUND
    assert norm <= NORM_BOUND
    # A history of another size would saturate or flush the gradients after a change of layout.
    ours, theirs = (state_of(each)["model"] for each in (job, control))
    for name in (name for name in theirs if name.endswith("scaling_ograd_amax")):
        torch.testing.assert_close(ours[name], theirs[name], rtol=0.4, atol=0)


def test_one_rank_learns_with_every_layer_in_fp8(unbroken):
    job = unbroken(1, 1)
    assert job.curve[STEPS][0] < job.curve[1][0] - 0.5
    counters = [t for name, t in state_of(job)["model"].items() if name.endswith("amax_counter")]
    assert [int(count) for count in counters] == [STEPS] * 7 * 4


def test_a_sharded_run_learns_in_nvfp4_and_is_served(run, widest):
    job = run(min(widest[0], 2), 1, "--recipe=nvfp4").succeeded()
    steps = [t for name, t in state_of(job)["model"].items() if name.endswith("scaling_step")]
    assert [int(step) for step in steps] == [STEPS] * 7
    assert float(re.search(r"(\S+) in NVFP4", job.output)[1]) < job.curve[1][0] - 0.5


def test_the_served_model_is_the_sharded_checkpoint_in_nvfp4(unbroken, widest):
    job = unbroken(*widest)
    served = fp_quant.load(plain_llama().bfloat16(), job.out / "nvfp4.safetensors")
    expected = plain_llama()
    assert not expected.load_state_dict(state_of(job)["model"], strict=False).missing_keys
    fp_quant.quantize_model(expected.bfloat16(), "nvfp4", progress=False)
    assert isinstance(served.model.layers[0].mlp.up_proj.weight, fp_quant.QuantizedTensor)
    assert_bitwise(*(fp_quant.dequantize_model(m).state_dict() for m in (served, expected)))
    before, after = map(float, re.search(r"(\S+) in bf16, (\S+) in NVFP4", job.output).groups())
    assert after == pytest.approx(before, rel=0.01)
    assert after < job.curve[1][0] - 0.5
    assert re.search(r"""^['"]The .{16,}""", job.output, re.MULTILINE)


@pytest.mark.parametrize("layout", [(1, 1), *LAYOUTS.values()], ids=["one", *LAYOUTS])
def test_every_rank_starts_from_a_plain_models_keyed_weights_bitwise(unbroken, layout):
    expected = dict(rng_tracker.init_model(plain_llama(), 0).named_parameters())
    for rank in range(layout[0]):
        assert_bitwise(torch.load(unbroken(*layout).notes / f"weights.{rank}"), expected)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_follows_one_ranks_curve_within_the_bound(unbroken, layout):
    assert_follows(unbroken(*layout), unbroken(1, 1), 1)


@pytest.mark.parametrize(
    ("mistake", "layout"), [("masks-by-local-column", (2, 2)), ("masks-by-local-sample", (2, 1))]
)
def test_a_wrong_mask_breaks_the_bound(run, unbroken, mistake, layout):
    assert gaps(run(*layout, fault=mistake).succeeded(), unbroken(1, 1))[0] > LOSS_BOUND


def test_lost_moments_break_the_bound(run, unbroken):
    control = unbroken(1, 1)
    job = run(1, 1, start=control.out / f"step-{MIDDLE}", fault="lost-optimizer").succeeded()
    assert gaps(job, control)[0] > LOSS_BOUND


@pytest.mark.parametrize(("saver", "loader"), [((8, 4), (1, 1)), ((1, 1), (4, 1))], ids=str)
def test_another_number_of_ranks_resumes_within_the_bound(run, unbroken, saver, loader):
    job = run(*loader, start=unbroken(*saver).out / f"step-{MIDDLE}").succeeded()
    assert_follows(job, unbroken(*saver), MIDDLE + 1)


def assert_killed(job, control, after):
    assert "Struck at" in job.output, job.output
    assert job.exit_codes == [-9]
    assert job.curve == {
        step: control.curve[step] for step in range(after + 1, STEPS + 1)[: len(job.curve)]
    }


def test_a_job_killed_again_and_again_ends_as_the_unbroken_one_bitwise(
    run, unbroken, widest, tmp_path
):
    control, last, out, done = unbroken(*widest), widest[0] - 1, tmp_path / "out", 0
    # With a save every other step: the rank that kills, when, and the last whole checkpoint then.
    for victim, moment, whole in [
        (last, "write:12", 0),  # in the middle of the first save's data
        (0, "step 6:1", 4),
        (0, "os.remove .*distcp:1", 6),  # while an old checkpoint is being removed
        (0, "open unfinished/.metadata:2", 8),  # with all the data written
        (0, "os.rename unfinished$:1", 8),  # with everything written
    ]:
        job = run(*widest, "--save-every=2", out=out, fault=f"kill-job:{victim}:{moment}")
        assert_killed(job, control, done)
        assert max((int(path.name[5:]) for path in out.glob("step-*")), default=0) == whole
        done = whole
    shutil.copytree(out, elsewhere := tmp_path / "copy" / "out")
    job = run(*widest, out=out).succeeded()
    assert job.curve == {step: control.curve[step] for step in range(done + 1, STEPS + 1)}
    assert_bitwise(state_of(job), state_of(control))
    assert quantized_by(job) == quantized_by(control)
    assert {path.name for path in out.iterdir()} == {"nvfp4.safetensors", "step-8", f"step-{STEPS}"}
    assert_follows(run(1, 1, out=elsewhere).succeeded(), control, done + 1)


@pytest.mark.skipif("FEWBITS_KILL_SWEEP" not in os.environ, reason="set FEWBITS_KILL_SWEEP=1")
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(("events", "stride"), [("^(open|os)", 1), ("write", 16)])
def test_a_kill_at_any_point_of_a_save_changes_nothing(run, victim, events, stride):
    short = partial(run, 2, 1, "--steps=4", "--save-every=1")
    control, start = short().succeeded(), short("--steps=2").succeeded()
    for count in itertools.count(1, stride):
        shutil.copytree(start.out, out := start.notes / str(count) / "out")
        job = short("--steps=3", out=out, fault=f"kill-job:{victim}:{events}:{count}")
        if "Struck at" not in job.output:
            break
        print(re.search("Struck at.*", job.output)[0])
        assert_bitwise(state_of(short(out=out).succeeded(), 4), state_of(control, 4))
    assert count > stride
    job.succeeded()


def test_a_finished_run_is_served_again_and_refuses_other_settings(run, unbroken, tmp_path):
    control = unbroken(1, 1)
    job = run(1, 1, start=control.out / f"step-{STEPS}").succeeded()
    assert f"Resumed after step {STEPS}, so training is over" in job.output
    assert (job.curve, quantized_by(job)) == ({}, quantized_by(control))
    (tmp_path / "text").write_text("Another text. " * 99)
    for option, value in ("--text", tmp_path / "text"), ("--width", 64):
        refused = run(1, 1, "--steps=99", option, value, out=job.out)
        assert refused.exit_codes == [1]
        assert f"step-{STEPS} was trained with {option}" in refused.output
    assert_bitwise(state_of(job), state_of(control))


def test_two_hosts_give_what_one_gives_bitwise(run, device, widest):
    if widest[0] < 2:
        pytest.skip("NCCL needs a GPU for each host")
    short = partial(run, *widest, "--steps=4", "--dtype=bfloat16")
    # On GPUs only the tests' own script asks for kernels that repeat.
    one, two = short().succeeded(), short(hosts=2, as_typed=device == "cpu").succeeded()
    assert list(two.curve) == [1, 2, 3, 4]
    assert two.curve == one.curve
    assert_bitwise(state_of(two, 4), state_of(one, 4))


def test_hosts_that_differ_are_refused_before_training(run, tmp_path):
    for extra, message in [
        (["--out", tmp_path], "Use a shared file system"),
        (["--seed=1"], "was started with --seed"),
    ]:
        job = run(2, 1, hosts=2, extra={1: extra})
        assert (job.exit_codes, job.curve) == ([1, 1], {})
        assert message in job.output


def test_a_rank_that_dies_ends_every_host_with_an_error(run):
    job = run(2, 1, hosts=2, fault="kill-rank:1:step 3:1")
    assert job.exit_codes == [1, 1]
    assert list(job.curve) in ([1], [1, 2])


def test_a_host_that_goes_silent_ends_the_other_with_an_error(run):
    job = run(2, 2, "--timeout=0.2", hosts=2, fault="freeze-rank:1:step 3:1")
    assert job.exit_codes == [1]
    assert list(job.curve) in ([1], [1, 2])
    assert re.search("timed out|timeout", job.output, re.IGNORECASE)
