"""Runs vLLM's config parsing, choice of schemes, weight loading and model code without a GPU.

Only its compiled kernels are replaced. They repack and multiply weights that vLLM has already
placed, fused and rescaled; here, compressed-tensors' helpers decode those weights instead.
Importing this changes the whole process, so tests reach it through the fixture ``vllm``.
"""

import contextlib
import functools
import importlib.machinery
import os
import sys
import tempfile
from unittest import mock

import torch
import torch.nn.functional as F
from compressed_tensors.compressors.mxfp6.helpers import unpack_fp6_from_uint8
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

_SCRATCH = tempfile.TemporaryDirectory()
os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CONFIGURE_LOGGING": "0"}
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_CACHE_ROOT": _SCRATCH.name}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class _Unused:
    """Stands in for libraries that vLLM imports for sampling, images and sound."""

    NAMES = "xgrammar", "llguidance", "torchvision", "torchaudio", "cv2", "mistral_common"

    def find_spec(self, name, *_):
        if name.partition(".")[0] in self.NAMES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__path__=[])

    def exec_module(self, module):
        pass


sys.meta_path.append(_Unused())

# ruff: noqa: E402
import vllm.distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.kernels.linear.base import LinearKernelOracle
from vllm.model_executor.kernels.linear.requantization_source import _FakeLinearKernel
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.oracle import base as experts_oracle
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

HOPPER = 90


def _decoded(codes, scales, cols, block):
    """A matrix in fp32, from codes of 4, 6 or 8 bits and a grid of scales."""
    rows = len(codes)
    if codes.dtype == torch.uint8:
        unpack = unpack_fp4_from_uint8 if 2 * codes.shape[1] == cols else unpack_fp6_from_uint8
        codes = unpack(codes, rows, cols, torch.float32)
    scales = torch.exp2(scales - 127.0) if scales.dtype == torch.uint8 else scales.float()
    scales = scales if scales.ndim == 2 else scales.view(-1, 1)
    height, width = block or (rows // scales.shape[0], cols // scales.shape[1])
    return codes.float() * scales.contiguous().kron(torch.ones(height, width))[:rows, :cols]


def _linear_weight(layer):
    codes = layer.weight.T if hasattr(layer, "processed_weight_dims") else layer.weight
    cols = getattr(layer, "input_size", None) or layer.embedding_dim
    weight = _decoded(codes, layer.weight_scale, cols, getattr(layer, "weight_block_size", None))
    return weight * getattr(layer, "weight_global_scale", 1)


def _expert_weights(layer):
    hidden, block = layer.hidden_size, getattr(layer, "weight_block_size", None)
    for name, cols in ("w13_weight", hidden), ("w2_weight", layer.intermediate_size_per_partition):
        codes = getattr(layer, f"{name}_packed", None)
        codes = getattr(layer, name) if codes is None else codes
        pairs = zip(codes, getattr(layer, f"{name}_scale"), strict=True)
        stack = torch.stack([_decoded(*pair, cols, block) for pair in pairs])
        if (divisors := getattr(layer, f"{name}_global_scale", None)) is not None:
            stack /= divisors.view(len(stack), -1)[:, :1, None]  # vLLM keeps the gate's alone
        yield name, stack


def _multiply(_, layer, x, bias=None):
    if not hasattr(layer, "decoded"):
        layer.decoded = _linear_weight(layer)
    return F.linear(x, layer.decoded, bias)


def _attend(layer, query, key, value, *_, **__):
    """Causal attention over one whole sequence."""
    heads = (x.reshape(len(x), -1, layer.head_size).transpose(0, 1) for x in (query, key, value))
    options = {"is_causal": True, "scale": layer.impl.scale, "enable_gqa": True}
    return F.scaled_dot_product_attention(*heads, **options).transpose(0, 1).flatten(1)


def _fp8_codes(values, scale):
    return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


@contextlib.contextmanager
def _without_kernels(capability):
    def supports(needed, error=True, match_exact=False):
        found = capability == needed if match_exact else capability >= needed
        assert found or not error, f"needs compute capability {needed}"
        return found

    def no_kernel(oracle):
        return oracle.placeholder_backend, experts_oracle.RequantizationSourceExperts

    # vLLM has placeholders for kernels, which it gives to weights that it will quantize again.
    skip = "maybe_skip_for_requantization_source"
    patches = [
        (LinearKernelOracle, skip, staticmethod(lambda: True)),
        (experts_oracle.MoEKernelOracle, skip, classmethod(no_kernel)),
        (_FakeLinearKernel, "process_weights_after_loading", lambda *_: None),
        (_FakeLinearKernel, "apply_weights", _multiply),
        (_FakeLinearKernel, "config", mock.Mock()),
        (Attention, "forward", _attend),
        (CustomOp, "dispatch_forward", lambda op, *_, **__: op.forward_native),
        (torch.ops, "_C", mock.MagicMock()),
        (vllm._custom_ops, "scaled_fp8_quant", _fp8_codes),
        (CompressedTensorsConfig, "_check_scheme_supported", staticmethod(supports)),
        (type(current_platform), "check_and_update_config", lambda *_: None),
        (registry, "_run_in_subprocess", lambda inspect: inspect()),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch, create=patch[1] == "config"))
        yield


@functools.cache
def _start_one_rank():
    vllm.distributed.init_distributed_environment(1, 0, f"file://{_SCRATCH.name}/store", 0, "gloo")


@contextlib.contextmanager
def loaded(folder, capability=HOPPER, **options):
    """vLLM's model in fp32, as a GPU of that compute capability would get it."""
    options = {"dtype": "float32", "enforce_eager": True, "use_tqdm_on_load": False} | options
    with _without_kernels(capability), torch.no_grad():
        config = EngineArgs(str(folder), **options).create_engine_config()
        loader = get_model_loader(config.load_config)
        with set_current_vllm_config(config), set_default_torch_dtype(torch.float32):
            _start_one_rank()
            vllm.distributed.destroy_model_parallel()  # its groups depend on the model
            vllm.distributed.initialize_model_parallel()
            model = loader.create_model(config, config.model_config)
            for parameter in model.parameters():  # so that one left unloaded shows
                if parameter.is_floating_point():
                    parameter.fill_(torch.nan)
            loader.load_weights(model, config.model_config)
            for layer in model.modules():
                if hasattr(layer, "scheme"):
                    layer.quant_method.process_weights_after_loading(layer)
            yield model


def weights_of(model):
    """Every parameter's values under vLLM's names, and how each quantized layer would run."""
    weights, methods = {}, {}
    for name, layer in model.named_modules():
        own, method = dict(layer.named_parameters(recurse=False)), None
        biases = {key: value for key, value in own.items() if "bias" in key}
        if hasattr(layer, "scheme"):
            method, own = layer.scheme, biases | {"weight": _linear_weight(layer)}
        elif isinstance(layer, RoutedExperts) and "w2_weight_scale" in own:
            method, own = layer.quant_method, biases | dict(_expert_weights(layer))
        if method:
            kind = type(method).__name__.removeprefix("CompressedTensors").removesuffix("Method")
            methods[name] = kind.replace("A4", "A16") if getattr(method, "use_a16", 0) else kind
        weights |= {f"{name}.{key}": value.data for key, value in own.items()}
    return weights, methods


def compare(folder, expected, capability=HOPPER):
    """The weights that differ from those of an unquantized folder, and the kinds of layer used."""
    with loaded(expected, max_model_len=64) as model:
        wanted, _ = weights_of(model)
    with loaded(folder, capability, max_model_len=64) as model:
        found, methods = weights_of(model)

    def agrees(name):  # the scales are multiplied in another order
        pair = found[name].float(), wanted[name].float()
        return pair[0].shape == pair[1].shape and torch.allclose(*pair, rtol=1e-6, atol=0)

    return [name for name in wanted if not (name in found and agrees(name))], methods


def kinds_of_layer(folder):
    with loaded(folder) as model:
        return set(weights_of(model)[1].values())


def input_scales(folder):
    with loaded(folder, max_model_len=64) as model:
        names = "input_global_scale_inv", "w13_input_global_scale", "w2_input_global_scale"
        parameters = model.named_parameters()
        return {x for name, p in parameters if name.endswith(names) for x in p.flatten().tolist()}


def next_tokens(folder, tokens):
    """The likeliest token after each of these."""
    with loaded(folder) as model:
        for layer in model.modules():
            layer.cpu_linear = F.linear
        with mock.patch.object(layer_utils, "dispatch_cpu_unquantized_gemm"):
            hidden = model(torch.tensor(tokens), torch.arange(len(tokens)))
            return model.compute_logits(hidden).argmax(-1).tolist()
