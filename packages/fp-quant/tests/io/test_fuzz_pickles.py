"""Damaged pickles and DeepSpeed's bytes are refused quickly, or give a tensor that works."""

import dataclasses
import json

import torch
from damage import (
    damaged_json,
    damaged_objects,
    damaged_tensors,
)
from fuzzing import fuzz, refused
from models import assert_usable

from fewbits.fp_quant import (
    FP_Quantize,
    QuantizationConfig,
    QuantizedLinear,
    from_deepspeed,
    quantize,
)
from fewbits.fp_quant._deepspeed.parameter import compute_device


def test_a_damaged_pickle_of_a_quantized_tensor():
    tensors = [quantize(torch.randn(2, 3, 20), scheme) for scheme in ("nvfp4", "fp8")]

    def check(case):
        rebuild, fields = case.random.choice(tensors).__reduce_ex__(2)
        fields = damaged_objects(case, fields)
        if not refused(lambda: rebuild(*fields), "QuantizedTensor"):
            assert_usable(rebuild(*fields))

    fuzz(check, 150)


def packed_layer():
    layer = QuantizedLinear(16, 2, quantization_config=QuantizationConfig(group_size=8))
    return layer.to(compute_device()).cpu()


def test_a_damaged_format_in_a_quantized_layers_state():
    layer, valid = packed_layer(), packed_layer().state_dict()
    packing = bytes(valid["weight_packing"].tolist())

    def check(case):
        if case.random.random() < 0.7:
            text = damaged_json(case, json.loads(packing)).encode()
            state = valid | {"weight_packing": torch.frombuffer(text, dtype=torch.uint8)}
        else:
            state = valid | {
                "weight_packing": damaged_objects(case, [valid["weight_packing"]] * 2)[0]
            }
        before = layer.weight.dequantized()
        is_refused = refused(lambda: layer.load_state_dict(state), "'weight|QuantizedParameter")
        assert not is_refused or torch.equal(layer.weight.dequantized(), before)

    fuzz(check, 60)


def test_a_damaged_pickle_of_a_quantized_parameter():
    rebuild, valid = packed_layer().weight.__reduce_ex__(2)

    def check(case):
        fields = damaged_objects(case, valid)
        if not refused(lambda: rebuild(*fields), "QuantizedParameter"):
            rebuild(*fields).dequantized()

    fuzz(check, 150)


def test_damaged_bytes_from_deepspeed():
    configs = [QuantizationConfig(*form, 16) for form in [(4, 1), (8, 3), (8, 2), (12, 7)]]
    packed = [FP_Quantize(config).quantize(torch.randn(3, 8).bfloat16()) for config in configs]

    def check(case):
        config, data = case.random.choice(list(zip(configs, packed, strict=True)))
        shape, part = (3, 8), case.random.choice(["data", "shape", "config"])
        if part == "data":
            data = damaged_tensors(case, {"": data}).get("", data)
        elif part == "shape":
            shape = damaged_objects(case, shape)
        else:
            setting = case.random.choice(["q_bits", "mantissa_bits", "group_size"])
            value = case.random.choice([None, "8", 8.0, -8, 0, 2, 3, 4, 6, 8, 12, 24, 2**40, 2**64])
            case.note(f"{setting} = {value!r}")
            config = dataclasses.replace(config, **{setting: value})
        message = "from_deepspeed|q_bits|group_size|Scheme|packs to|quantized tensor cannot be"
        if not refused(lambda: from_deepspeed(data, shape, config), message):
            assert_usable(from_deepspeed(data, shape, config))

    fuzz(check, 150)
