import copy
import pickle
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
from models import saved_for_backward
from torch import nn

from fewbits.fp_quant import (
    FP_Quantize,
    LoRAConfig,
    OptimizedLinear,
    QuantizationConfig,
    QuantizedLinear,
    QuantizedParameter,
)
from fewbits.fp_quant._deepspeed import matmul, parameter

every_width = pytest.mark.parametrize("q_bits", [4, 6, 8, 12])
MANTISSA_BITS = {4: 1, 6: 2, 8: 3, 12: 7}


@pytest.fixture(autouse=True)
def compute_on(monkeypatch):
    """Names the compute device. Any other than the CPU makes the CPU a place where data waits."""

    def choose(kind):
        monkeypatch.setattr(
            torch.accelerator, "current_accelerator", lambda **_: kind and torch.device(kind)
        )

    choose(None)
    return choose


def bf16(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def assert_quantized_from(values, original, q_bits=8):
    assert (values.shape, values.dtype) == (original.shape, original.dtype)
    assert (values - original).abs().max() <= original.abs().max() * 2.0 ** -MANTISSA_BITS[
        q_bits
    ] / 2


def test_the_config_has_deepspeeds_defaults_is_mutable_and_compares_by_value():
    config = QuantizationConfig()
    assert config == QuantizationConfig(8, None, 512, torch.uint8, torch.bfloat16)
    config.q_bits = 6
    assert config == QuantizationConfig(q_bits=6) != QuantizationConfig()


@pytest.mark.parametrize(
    ("q_bits", "mantissa_bits", "oracle"),
    [
        (4, None, ml_dtypes.float4_e2m1fn),
        (6, None, ml_dtypes.float6_e3m2fn),
        (6, 3, ml_dtypes.float6_e2m3fn),
        (8, None, ml_dtypes.float8_e4m3fn),
        (8, 2, ml_dtypes.float8_e5m2),
    ],
)
def test_bytes_are_each_groups_codes_and_then_its_multiplier(q_bits, mantissa_bits, oracle):
    x, expected = bf16(3, 16), b""
    for group in x.float().numpy().reshape(-1, 8):
        scale = np.abs(group).max() / np.float32(ml_dtypes.finfo(oracle).max)
        codes = (group / scale).astype(oracle).view(np.uint8).tolist()
        stream = sum(code << q_bits * i for i, code in enumerate(codes))
        expected += stream.to_bytes(q_bits, "little") + scale.tobytes()
    packed = QuantizedParameter(x, quantization_config=QuantizationConfig(q_bits, mantissa_bits, 8))
    assert packed.data.numpy().tobytes() == expected


def test_twelve_bits_are_e4m7():
    x = torch.tensor([510, 2 + 2**-6, 2.0**-13, -1], dtype=torch.bfloat16)
    packed = QuantizedParameter(x, quantization_config=QuantizationConfig(12, group_size=4))
    assert (len(packed), packed.dequantized().tolist()) == (10, x.tolist())


@every_width
def test_a_parameter_on_the_compute_device_is_packed_at_construction(q_bits):
    x = bf16(5, 5)
    p = QuantizedParameter(x, quantization_config=QuantizationConfig(q_bits))
    assert isinstance(p, nn.Parameter)
    assert (p.data.shape, p.dtype, p.requires_grad) == ((64 * q_bits + 4,), torch.uint8, False)
    assert_quantized_from(p.dequantized(), x, q_bits)


def test_requires_grad_is_refused():
    with pytest.raises(ValueError, match="requires_grad=True"):
        QuantizedParameter(bf16(5, 5), requires_grad=True)


def test_a_parameter_elsewhere_is_packed_when_it_is_moved(compute_on):
    compute_on("cuda")
    x = bf16(5, 5)
    p, layer = QuantizedParameter(x), QuantizedLinear(5, 5)
    assert torch.equal(p.to("cpu").dequantized(), x)
    original = layer.weight.data
    compute_on(None)
    assert p.to("cpu").dtype == p.cpu().dtype == layer.to("cpu").weight.dtype == torch.uint8
    assert p.dtype == torch.bfloat16
    assert_quantized_from(p.to("cpu").dequantized(), x)
    assert_quantized_from(layer.weight.dequantized(), original)


def test_the_compute_device_is_the_accelerator_or_else_the_cpu(compute_on):
    assert parameter.compute_device().type == "cpu"
    compute_on("cuda")
    assert parameter.compute_device().type == "cuda"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.uint8])
def test_another_dtype_constructs_and_is_refused_at_the_move(dtype):
    p = QuantizedParameter(torch.ones(5, 5, dtype=dtype))
    with pytest.raises(TypeError, match="source_dtype=") as caught:
        p.to("cpu")
    assert isinstance(caught.value, AssertionError)
    assert (p.shape, p.dtype) == ((5, 5), dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_source_dtype_admits_fp16_and_fp32(dtype):
    x = torch.randn(5, 5, dtype=dtype)
    p = QuantizedParameter(x, quantization_config=QuantizationConfig(source_dtype=dtype))
    assert_quantized_from(p.dequantized(), x)


@pytest.mark.parametrize(
    "clone",
    [
        lambda p: QuantizedParameter(p.data, **p.__dict__),
        lambda p: p.to("cpu"),
        lambda p: pickle.loads(pickle.dumps(p)),
        lambda p: QuantizedParameter(p.data, _is_hf_initialized=True, **p.__dict__),
        QuantizedParameter,
        copy.deepcopy,
        copy.copy,
    ],
)
def test_a_clone_has_the_same_bytes_config_and_shape(clone):
    p = QuantizedParameter(bf16(5, 5), quantization_config=QuantizationConfig(6))
    twin = clone(p).to("cpu")
    assert type(twin) is QuantizedParameter
    assert torch.equal(twin.data, p.data)
    assert twin.quantization_config == p.quantization_config
    assert torch.equal(twin.dequantized(), p.dequantized())


def test_sharing_or_changing_a_config_or_quantizer_does_not_reinterpret_bytes():
    config = QuantizationConfig()
    quantizer, x = FP_Quantize(config), bf16(5, 5)
    first = QuantizedParameter(x, quantizer=quantizer)
    config.mantissa_bits = 2
    QuantizedParameter(bf16(3), quantizer=quantizer)
    assert_quantized_from(first.dequantized(), x)


def test_packed_bytes_are_never_cast():
    layer = QuantizedLinear(8, 8)
    with pytest.raises(TypeError, match="dequantized"):
        layer.weight.to(torch.float16)
    assert layer.half()(bf16(2, 8).half()).dtype == torch.float16


@every_width
@pytest.mark.parametrize("shape", [(5, 5), (1024, 7), (72, 30)])
def test_the_linear_and_its_gradients_are_the_dequantized_layers(q_bits, shape):
    config = QuantizationConfig(q_bits, source_dtype=torch.float32)
    layer = QuantizedLinear(*shape, bias=True, quantization_config=config, dtype=torch.float32)
    x = torch.randn(3, shape[0], requires_grad=True)
    outputs = layer(x), x @ layer.weight.dequantized().T + layer.bias
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, layer.bias)) for y in outputs))
    assert not saved_for_backward(lambda: layer(x))


@pytest.mark.parametrize("inputs", [1024, 72], ids=["whole groups", "groups across rows"])
def test_the_linear_reuses_its_scales_until_any_write_changes_them(inputs):
    layer, other, x = QuantizedLinear(inputs, 30), QuantizedLinear(inputs, 30), bf16(2, inputs)
    other.load_state_dict({"weight": bf16(30, inputs)})
    with mock.patch.object(matmul, "packed_linear", wraps=matmul.packed_linear) as fused:
        assert torch.equal(layer(x), layer(x))
    first, second = (call.args[1].scales for call in fused.call_args_list)
    assert first is second
    layer.weight.numpy()[:] = other.weight.numpy()  # no version counter sees this
    assert torch.equal(layer(x), other(x))


def test_a_linear_that_could_not_be_quantized_is_refused():
    with pytest.raises(TypeError, match="source_dtype="):
        QuantizedLinear(8, 8, dtype=torch.float32)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("waiting", [False, True])
def test_the_linear_loads_packed_and_plain_weights(compute_on, assign, waiting):
    source, plain, x = QuantizedLinear(16, 4), bf16(4, 16), bf16(2, 16)
    compute_on("cuda" if waiting else None)
    from_packed, from_plain = QuantizedLinear(16, 4), QuantizedLinear(16, 4)
    from_packed.load_state_dict(source.state_dict(), assign=assign)
    from_plain.load_state_dict({"weight": plain}, assign=assign)
    assert torch.equal(from_packed(x), source(x))
    assert_quantized_from(from_plain.weight.dequantized(), plain)


def test_bytes_of_the_same_size_in_another_format_do_not_load():
    state = dict(nn.Sequential(QuantizedLinear(16, 4)).state_dict())
    for layer in QuantizedLinear(16, 4, False, QuantizationConfig(8, 2)), QuantizedLinear(4, 16):
        with pytest.raises(ValueError, match=r"'0\.weight' is packed as"):
            nn.Sequential(layer).load_state_dict(state)


def test_bytes_without_their_format_do_not_load():
    layer = QuantizedLinear(16, 4)
    with pytest.raises(ValueError, match="'weight_packing', its format, is missing"):
        layer.load_state_dict({"weight": layer.weight.data})


def test_plain_values_that_arrive_without_a_move_are_packed_before_use():
    plain, x = bf16(4, 16), bf16(2, 16)
    layers = [QuantizedLinear(16, 4, device="meta").to_empty(device="cpu"), QuantizedLinear(16, 4)]
    layers[0].load_state_dict({"weight": plain})
    layers[1].weight.data = plain
    for layer in layers:
        layer(x)
        assert torch.equal(layer.weight, QuantizedParameter(plain))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch cannot trace the subclass")
def test_the_linear_compiles_into_one_graph():
    layer, x = QuantizedLinear(16, 4), bf16(2, 16)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_optimized_linear_builds_what_the_configs_ask_for():
    assert type(OptimizedLinear(8, 4)) is nn.Linear
    assert type(OptimizedLinear(8, 4, quantization_config=QuantizationConfig())) is QuantizedLinear
    with pytest.raises(ValueError, match="expected a LoRAConfig"):
        OptimizedLinear(8, 4, lora_config={"lora_r": 2})


@pytest.mark.parametrize("config", [None, QuantizationConfig(6)])
def test_lora_trains_the_adapters_over_a_frozen_base(config):
    layer = OptimizedLinear(32, 16, False, LoRAConfig(4, 8), config, device="cpu")
    trainable = [name for name, p in layer.named_parameters() if p.requires_grad]
    assert trainable == ["lora_weight_1.weight", "lora_weight_2.weight"]
    assert layer.weight.dtype == (torch.uint8 if config else torch.bfloat16)
    base, x = layer.weight.data.clone(), bf16(8, 32)
    start, optimizer = layer(x).detach(), torch.optim.Adam(layer.parameters(), 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        layer(x).square().mean().backward()
        optimizer.step()
    assert layer(x).square().mean() < 0.7 * start.square().mean()
    assert torch.equal(layer(x), start + 2 * layer.lora_weight_2(layer.lora_weight_1(x)))
    assert torch.equal(layer.weight.data, base)


def test_delayed_adapters_wait_for_init_lora():
    layer = OptimizedLinear(8, 4, lora_config=LoRAConfig(delay_lora_init=True), device="cpu")
    with pytest.raises(RuntimeError, match="init_lora"):
        layer(bf16(8))
    layer.init_lora()
    assert layer(bf16(8)).shape == (4,)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("offload_ratio", 1.5),
        ("offload_ratio", "0.5"),
        ("target_mods", "q_proj"),
    ],
)
def test_a_bad_lora_option_is_named(option, value):
    with pytest.raises(ValueError, match=option):
        OptimizedLinear(8, 4, lora_config=LoRAConfig(**{option: value}))


def test_base_weight_sharding_needs_a_count_and_a_process_group():
    for one in 1.0, True, torch.tensor(1):
        layer = OptimizedLinear(8, 4, lora_config=LoRAConfig(base_weight_sharding=one))
        assert layer.weight.shape == (4, 8)
    for count in 0, 2.0, False:
        with pytest.raises(ValueError, match="base_weight_sharding must be a positive int"):
            OptimizedLinear(8, 4, lora_config=LoRAConfig(base_weight_sharding=count))
    with pytest.raises(RuntimeError, match="init_process_group"):
        OptimizedLinear(8, 4, lora_config=LoRAConfig(base_weight_sharding=2))


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"q_dtype": torch.float8_e4m3fn}, NotImplementedError),
        ({"q_bits": 5}, ValueError),
        ({"mantissa_bits": 4}, ValueError),
        ({"group_size": 0}, ValueError),
        ({"group_size": 3, "q_bits": 4}, ValueError),
    ],
)
def test_a_quantization_option_that_is_not_honoured_raises(options, kind):
    with pytest.raises(kind, match=next(iter(options))):
        QuantizedParameter(bf16(8), quantization_config=QuantizationConfig(**options))


@every_width
def test_fp_quantize_round_trips_and_gives_its_scales(q_bits):
    quantizer, x, out = FP_Quantize(QuantizationConfig(group_size=128)), bf16(4, 256), bf16(4, 256)
    packed = quantizer.quantize(x, q_bits=q_bits)
    assert packed.shape == (8, 16 * q_bits + 4)
    assert_quantized_from(quantizer.dequantize(packed, q_bits=q_bits), x, q_bits)
    assert quantizer.dequantize(packed, fp_out=out) is out
    assert torch.equal(out, quantizer.dequantize(packed))
    largest = torch.tensor({4: 6.0, 6: 28.0, 8: 448.0, 12: 510.0}[q_bits])
    assert torch.equal(quantizer.get_scales(), x.view(8, -1).abs().amax(1, True).float() / largest)


@pytest.mark.parametrize("shape", [(4, 8, 16), (5, 3, 7)])
def test_fp_quantize_selects_entries_and_splits_off_its_scales(shape):
    quantizer, x = FP_Quantize(QuantizationConfig(group_size=16)), bf16(*shape)
    packed, indexes = quantizer.quantize(x), torch.tensor([3, 0, -1], dtype=torch.int32)
    codes, scale = quantizer.quantize(x, return_meta_tensor=True)
    whole = quantizer.dequantize(packed)
    assert codes.shape == shape
    assert torch.equal(quantizer.dequantize(codes, scale=scale), whole)
    assert torch.equal(quantizer.selective_dequantize(packed, indexes), whole[indexes])
    assert torch.equal(quantizer.selective_dequantize(codes, indexes, scale=scale), whole[indexes])


def test_fp_quantize_names_each_misuse():
    quantizer = FP_Quantize(QuantizationConfig())
    with pytest.raises(RuntimeError, match="call quantize"):
        quantizer.dequantize(torch.zeros(516, dtype=torch.uint8))
    packed = quantizer.quantize(bf16(2, 8))
    for call, kind, message in [
        (lambda: quantizer.quantize(bf16(8) / 0), ValueError, "8 infinite"),
        (lambda: quantizer.dequantize(packed, q_mantisa_bits=2), ValueError, "was quantized with"),
        (lambda: quantizer.dequantize(packed[:, 1:]), ValueError, "516 uint8 bytes"),
        (lambda: quantizer.dequantize(packed, fp_out=bf16(3)), ValueError, "hold 16 values"),
        (lambda: quantizer.selective_dequantize(packed, torch.tensor([2])), IndexError, "index 2"),
    ]:
        with pytest.raises(kind, match=message):
            call()
