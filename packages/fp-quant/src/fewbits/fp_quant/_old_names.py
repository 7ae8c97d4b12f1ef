"""Where the names that earlier releases wrote into pickles are now. Rows are never removed."""

OLD_NAMES = {
    "_report:LayerReport": "_model.report:LayerReport",
    "_report:Report": "_model.report:Report",
    "_tensor:QuantizedTensor": "_tensor.quantized:QuantizedTensor",
    "_tensor:_unpickle": "_tensor.quantized:_unpickle",
    "hf._adapters:_merge": "hf._peft.adapters:_merge",
    "hf._adapters:_save": "hf._peft.adapters:_save",
    "hf._plan:Choice": "_weights.choices:Choice",
}
