"""Megatron's names for this rank's groups, ranks and world sizes."""

from __future__ import annotations

import torch.distributed as dist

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


def get_data_parallel_group() -> dist.ProcessGroup:
    return group_along("dp", "get_data_parallel_group")


def get_data_parallel_rank() -> int:
    return rank_and_size("dp", "get_data_parallel_rank")[0]


def get_data_parallel_world_size() -> int:
    return rank_and_size("dp", "get_data_parallel_world_size")[1]


def get_context_parallel_group() -> dist.ProcessGroup:
    return group_along("cp", "get_context_parallel_group")


def get_expert_model_parallel_group() -> dist.ProcessGroup:
    return group_along("ep", "get_expert_model_parallel_group")


def get_expert_tensor_parallel_group() -> dist.ProcessGroup:
    return group_along("etp", "get_expert_tensor_parallel_group")
