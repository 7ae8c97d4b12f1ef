"""Where the names that earlier releases wrote into pickles are now. Rows are never removed.

Classes have not moved, because ``torch.load(weights_only=True)`` allows a class by its module.
"""

OLD_NAMES = {
    "_backends:backend": "_backends.dispatch:backend",
    "_functions:decode": "_ops.codec:decode",
    "_functions:dequantize_blocks": "_ops.quantization:dequantize_blocks",
    "_functions:encode": "_ops.codec:encode",
    "_functions:packed_linear": "_ops.linear:packed_linear",
    "_functions:quantize_blocks": "_ops.quantization:quantize_blocks",
    "_random:keyed_dropout": "_ops.random:keyed_dropout",
    "_random:keyed_normal_": "_ops.random:keyed_normal_",
    "_random:keyed_uniform_": "_ops.random:keyed_uniform_",
    "_random:philox4x32": "_ops.random:philox4x32",
    "_training:adamw_moment": "_ops.adamw:adamw_moment",
    "_training:adamw_step_": "_ops.adamw:adamw_step_",
    "_training:cast_fp8": "_ops.casts:cast_fp8",
    "_training:encode_adamw_moment": "_ops.adamw:encode_adamw_moment",
    "_training:largest_magnitudes": "_ops.casts:largest_magnitudes",
}
