"""Where the names that earlier releases wrote into pickles are now. Rows are never removed.

Classes have not moved, because ``torch.load(weights_only=True)`` allows a class by its module.
"""

OLD_NAMES = {
    "_backends:backend": "_backends.dispatch:backend",
    "_functions:decode": "_ops.functions:decode",
    "_functions:dequantize_blocks": "_ops.functions:dequantize_blocks",
    "_functions:encode": "_ops.functions:encode",
    "_functions:packed_linear": "_ops.functions:packed_linear",
    "_functions:quantize_blocks": "_ops.functions:quantize_blocks",
    "_random:keyed_dropout": "_ops.random_functions:keyed_dropout",
    "_random:keyed_normal_": "_ops.random_functions:keyed_normal_",
    "_random:keyed_uniform_": "_ops.random_functions:keyed_uniform_",
    "_random:philox4x32": "_ops.random_functions:philox4x32",
    "_training:adamw_moment": "_ops.training_functions:adamw_moment",
    "_training:adamw_step_": "_ops.training_functions:adamw_step_",
    "_training:cast_fp8": "_ops.training_functions:cast_fp8",
    "_training:encode_adamw_moment": "_ops.training_functions:encode_adamw_moment",
    "_training:largest_magnitudes": "_ops.training_functions:largest_magnitudes",
}
