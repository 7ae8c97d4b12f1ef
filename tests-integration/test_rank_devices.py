"""Which GPU each rank is on after initialize_model_parallel, under torchrun."""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from training_jobs import run_under_torchrun

from fewbits import rng_tracker
from fewbits.rng_tracker._megatron import layout

RANKS = 3
# How many GPUs a rank sees, which one each rank chooses for itself, and where they must end up.
CASES = {
    "untouched": (4, [0, 0, 0], [0, 1, 2]),
    "chosen in reverse": (4, [2, 1, 0], [2, 1, 0]),
    "chosen with gaps": (8, [0, 2, 4], [0, 2, 4]),
    "one visible GPU each": (1, [0, 0, 0], [0, 0, 0]),
}


@contextlib.contextmanager
def pretended_gpus(count, current):
    """cpu:0 stands for a GPU, and "cpu:gloo" for a back end that is not plain gloo."""
    chosen = [current]
    with (
        mock.patch.multiple(
            torch.accelerator,
            device_count=lambda: count,
            current_device_index=lambda: chosen[-1],
            set_device_index=chosen.append,
        ),
        mock.patch.object(layout, "default_device", return_value=torch.device("cpu", 0)),
        mock.patch.object(dist, "get_default_backend_for_device", return_value="cpu:gloo"),
    ):
        yield


def rank_main(folder, case):
    rank, gpus = int(os.environ["RANK"]), contextlib.nullcontext()
    if case != "real":
        gpus = pretended_gpus(CASES[case][0], CASES[case][1][rank])
    with gpus:
        torch.accelerator.current_device_index()  # as importing a library may, this starts CUDA
        mesh = rng_tracker.initialize_model_parallel()
        dist.all_reduce(torch.ones(1, device=mesh.device_type))
        Path(folder, f"gpu.{rank}").write_text(str(torch.accelerator.current_device_index()))
    dist.destroy_process_group()


def gpus_of_ranks(device, ranks, folder, case):
    run_under_torchrun(device, ranks, folder, __file__, folder, case)
    return [int((folder / f"gpu.{rank}").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("case", CASES)
def test_each_rank_takes_its_own_pretended_gpu_unless_the_program_chose(case, tmp_path):
    assert gpus_of_ranks("cpu", RANKS, tmp_path, case) == CASES[case][2]


@pytest.mark.all_gpus
def test_each_rank_takes_its_own_gpu(tmp_path):
    ranks = torch.cuda.device_count()
    assert gpus_of_ranks("cuda", ranks, tmp_path, "real") == list(range(ranks))


if __name__ == "__main__":
    rank_main(*sys.argv[1:])
