"""Megatron's RNG tracker on any device, and random numbers that do not depend on sharding."""

from ._checkpoint import checkpoint
from ._groups import (
    get_context_parallel_group,
    get_data_parallel_group,
    get_data_parallel_rank,
    get_data_parallel_world_size,
    get_expert_model_parallel_group,
    get_expert_tensor_parallel_group,
    get_pipeline_model_parallel_group,
    get_pipeline_model_parallel_rank,
    get_pipeline_model_parallel_world_size,
    get_tensor_model_parallel_group,
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
)
from ._keyed import dropout, normal_, trunc_normal_, uniform_
from ._keys import key
from ._layout import (
    destroy_model_parallel,
    initialize_model_parallel,
    model_parallel_is_initialized,
)
from ._model_dropout import key_dropout
from ._model_init import init_model
from ._seeding import (
    get_cuda_rng_tracker,
    get_data_parallel_rng_tracker_name,
    get_expert_parallel_rng_tracker_name,
    model_parallel_cuda_manual_seed,
)
from ._steps import dropout_step
from ._tracker import CudaRNGStatesTracker, RNGStatesTracker

__all__ = [
    "CudaRNGStatesTracker",
    "RNGStatesTracker",
    "checkpoint",
    "destroy_model_parallel",
    "dropout",
    "dropout_step",
    "get_context_parallel_group",
    "get_cuda_rng_tracker",
    "get_data_parallel_group",
    "get_data_parallel_rank",
    "get_data_parallel_rng_tracker_name",
    "get_data_parallel_world_size",
    "get_expert_model_parallel_group",
    "get_expert_parallel_rng_tracker_name",
    "get_expert_tensor_parallel_group",
    "get_pipeline_model_parallel_group",
    "get_pipeline_model_parallel_rank",
    "get_pipeline_model_parallel_world_size",
    "get_tensor_model_parallel_group",
    "get_tensor_model_parallel_rank",
    "get_tensor_model_parallel_world_size",
    "init_model",
    "initialize_model_parallel",
    "key",
    "key_dropout",
    "model_parallel_cuda_manual_seed",
    "model_parallel_is_initialized",
    "normal_",
    "trunc_normal_",
    "uniform_",
]
