"""Where the names that earlier releases wrote into pickles are now. Rows are never removed."""

_GETTERS = [
    "seeding:get_cuda_rng_tracker",
    *(f"seeding:get_{kind}_parallel_rng_tracker_name" for kind in ("data", "expert")),
    *(f"groups:get_{kind}_parallel_group" for kind in ("context", "expert_model", "expert_tensor")),
    *(
        f"groups:get_{kind}_parallel_{what}"
        for kind in ("tensor_model", "pipeline_model", "data")
        for what in ("group", "rank", "world_size")
    ),
]
OLD_NAMES = {
    **{f"_{getter}": f"_megatron.{getter}" for getter in _GETTERS},
    "_checkpoint:checkpoint": "_megatron.checkpoint:checkpoint",
    "_keyed:dropout": "_keyed.ops:dropout",
    "_keyed:normal_": "_keyed.ops:normal_",
    "_keyed:trunc_normal_": "_keyed.ops:trunc_normal_",
    "_keyed:uniform_": "_keyed.ops:uniform_",
    "_keys:key": "_keyed.keys:key",
    "_layout:destroy_model_parallel": "_megatron.layout:destroy_model_parallel",
    "_layout:initialize_model_parallel": "_megatron.layout:initialize_model_parallel",
    "_layout:model_parallel_is_initialized": "_megatron.layout:model_parallel_is_initialized",
    "_model_dropout:KeyedDropout": "_model.dropout:KeyedDropout",
    "_model_dropout:key_dropout": "_model.dropout:key_dropout",
    "_model_init:init_model": "_model.initialization:init_model",
    "_seeding:model_parallel_cuda_manual_seed": "_megatron.seeding:model_parallel_cuda_manual_seed",
    "_steps:dropout_step": "_model.steps:dropout_step",
    "_tracker:RNGStatesTracker": "_megatron.tracker:RNGStatesTracker",
}
