"""Megatron's RNG tracker on any device, and random numbers that do not depend on sharding."""

from fewbits.kernels._shared import old_names as _old

from . import _old_names
from ._keyed.keys import key
from ._keyed.ops import dropout, normal_, trunc_normal_, uniform_
from ._megatron.checkpoint import checkpoint
from ._megatron.generators import convert_cuda_rng_state
from ._megatron.groups import (
    get_context_parallel_group,
    get_context_parallel_rank,
    get_context_parallel_world_size,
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
    is_pipeline_first_stage,
    is_pipeline_last_stage,
)
from ._megatron.layout import (
    destroy_model_parallel,
    initialize_model_parallel,
    model_parallel_is_initialized,
)
from ._megatron.seeding import (
    get_all_rng_states,
    get_cuda_rng_tracker,
    get_data_parallel_rng_tracker_name,
    get_expert_parallel_rng_tracker_name,
    initialize_rng_tracker,
    model_parallel_cuda_manual_seed,
)
from ._megatron.tracker import CudaRNGStatesTracker, RNGStatesTracker
from ._megatron.without_output import CheckpointWithoutOutput, CheckpointWithoutOutputManager
from ._model.dropout import key_dropout
from ._model.initialization import init_model
from ._model.steps import dropout_step

__all__ = [
    "CheckpointWithoutOutput",
    "CheckpointWithoutOutputManager",
    "CudaRNGStatesTracker",
    "RNGStatesTracker",
    "checkpoint",
    "convert_cuda_rng_state",
    "destroy_model_parallel",
    "dropout",
    "dropout_step",
    "get_all_rng_states",
    "get_context_parallel_group",
    "get_context_parallel_rank",
    "get_context_parallel_world_size",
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
    "initialize_rng_tracker",
    "is_pipeline_first_stage",
    "is_pipeline_last_stage",
    "key",
    "key_dropout",
    "model_parallel_cuda_manual_seed",
    "model_parallel_is_initialized",
    "normal_",
    "trunc_normal_",
    "uniform_",
]

_old.keep_old_names(__name__, _old_names.OLD_NAMES, safe=["_tracker:RNGStatesTracker"])
