"""One process. Eight are in tests-integration."""

import math

import pytest
import torch
import torch.distributed as dist

import fewbits.rng_tracker as rng


def test_no_arguments_work_in_a_lone_process_and_destroy_undoes_it():
    for _ in range(2):
        mesh = rng.initialize_model_parallel()
        assert mesh.mesh_dim_names == ("pp", "dp", "cp", "tp")
        assert rng.get_tensor_model_parallel_group().size() == 1
        with pytest.raises(RuntimeError, match="already initialized"):
            rng.initialize_model_parallel()
        rng.destroy_model_parallel()
        assert not rng.model_parallel_is_initialized()
        assert not dist.is_initialized()
        with pytest.raises(RuntimeError, match="call initialize_model_parallel first"):
            rng.get_data_parallel_group()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((4, 2), ValueError, "world size, 1, is not divisible .*tensor 4 x context 1 x pipeline 2"),
        ((0,), ValueError, "at least 1"),
        ((1.0,), TypeError, "integer"),
        ((1, 1, 2), NotImplementedError, "virtual"),
    ],
)
def test_bad_sizes_start_nothing(arguments, error, message):
    with pytest.raises(error, match=message):
        rng.initialize_model_parallel(*arguments)
    assert not dist.is_initialized()


def test_a_timeout_reaches_every_group():
    mesh = rng.initialize_model_parallel(distributed_timeout_minutes=1.5)
    groups = dist.group.WORLD, *mesh.get_all_groups(), rng.get_expert_model_parallel_group()
    device = torch.device(mesh.device_type)
    seconds = {group._get_backend(device).options._timeout.total_seconds() for group in groups}
    rng.destroy_model_parallel()
    assert seconds == {90}


@pytest.mark.parametrize("minutes", [0, -1, math.nan, math.inf, "10"])
def test_a_bad_timeout_starts_nothing(minutes):
    with pytest.raises(ValueError, match="distributed_timeout_minutes must be a number above 0"):
        rng.initialize_model_parallel(distributed_timeout_minutes=minutes)
    assert not dist.is_initialized()


def test_one_of_several_processes_does_not_take_itself_for_rank_zero(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(RuntimeError, match="call initialize_model_parallel first"):
        rng.model_parallel_cuda_manual_seed(1)
