"""Megatron's names for this rank's groups, ranks and world sizes."""

from __future__ import annotations

import torch.distributed as dist

from .._arguments import refuse_options
from .layout import group_along, rank_and_size


def get_tensor_model_parallel_group() -> dist.ProcessGroup:
    return group_along("tp", "get_tensor_model_parallel_group")


def get_tensor_model_parallel_rank() -> int:
    return rank_and_size("tp", "get_tensor_model_parallel_rank")[0]


def get_tensor_model_parallel_world_size() -> int:
    return rank_and_size("tp", "get_tensor_model_parallel_world_size")[1]


def get_pipeline_model_parallel_group() -> dist.ProcessGroup:
    return group_along("pp", "get_pipeline_model_parallel_group")


def get_pipeline_model_parallel_rank() -> int:
    return rank_and_size("pp", "get_pipeline_model_parallel_rank")[0]


def get_pipeline_model_parallel_world_size() -> int:
    return rank_and_size("pp", "get_pipeline_model_parallel_world_size")[1]


def _stage(operation: str, vp_stage: int | None) -> tuple[int, int]:
    refuse_options(operation, vp_stage=vp_stage)
    return rank_and_size("pp", operation)


def is_pipeline_first_stage(ignore_virtual: bool = True, vp_stage: int | None = None) -> bool:
    """A rank has one stage, so ``ignore_virtual`` gives the same answer either way."""
    return _stage("is_pipeline_first_stage", vp_stage)[0] == 0


def is_pipeline_last_stage(ignore_virtual: bool = True, vp_stage: int | None = None) -> bool:
    """A rank has one stage, so ``ignore_virtual`` gives the same answer either way."""
    rank, stages = _stage("is_pipeline_last_stage", vp_stage)
    return rank == stages - 1


def _data_axis(with_context_parallel: bool) -> str:
    return "dp_cp" if with_context_parallel else "dp"


def get_data_parallel_group(with_context_parallel: bool = False) -> dist.ProcessGroup:
    return group_along(_data_axis(with_context_parallel), "get_data_parallel_group")


def get_data_parallel_rank(with_context_parallel: bool = False) -> int:
    return rank_and_size(_data_axis(with_context_parallel), "get_data_parallel_rank")[0]


def get_data_parallel_world_size(with_context_parallel: bool = False) -> int:
    return rank_and_size(_data_axis(with_context_parallel), "get_data_parallel_world_size")[1]


def get_context_parallel_group() -> dist.ProcessGroup:
    return group_along("cp", "get_context_parallel_group")


def get_context_parallel_rank() -> int:
    return rank_and_size("cp", "get_context_parallel_rank")[0]


def get_context_parallel_world_size() -> int:
    return rank_and_size("cp", "get_context_parallel_world_size")[1]


def get_expert_model_parallel_group() -> dist.ProcessGroup:
    return group_along("ep", "get_expert_model_parallel_group")


def get_expert_tensor_parallel_group() -> dist.ProcessGroup:
    return group_along("etp", "get_expert_tensor_parallel_group")
