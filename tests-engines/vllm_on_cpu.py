"""Runs vLLM's config parsing, choice of schemes and weight loading without a GPU.

Only its compiled kernels are replaced. They repack and multiply weights that vLLM has already
placed, fused and rescaled, and here they decode those weights with compressed-tensors' helpers.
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

import vllm.distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.custom_op import CustomOp  # noqa: E402
from vllm.model_executor.kernels.linear import base, requantization_source  # noqa: E402
from vllm.model_executor.layers.fused_moe import RoutedExperts  # noqa: E402
from vllm.model_executor.layers.fused_moe.oracle.base import MoEKernelOracle  # noqa: E402
from vllm.model_executor.layers.quantization.compressed_tensors import (  # noqa: E402
    compressed_tensors,
)
from vllm.model_executor.model_loader import get_model_loader  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402

AMPERE, HOPPER = 80, 90


def decoded(codes, scales, rows, cols, block=None):
    """A matrix in fp32, from codes of 4, 6 or 8 bits and a grid of scales."""
    if codes.dtype == torch.uint8:
        unpack = unpack_fp4_from_uint8 if 2 * codes.shape[1] == cols else unpack_fp6_from_uint8
        codes = unpack(codes, rows, cols, torch.float32)
    scales = torch.exp2(scales - 127.0) if scales.dtype == torch.uint8 else scales.float()
    scales = scales if scales.ndim == 2 else scales.view(-1, 1)
    height, width = block or (rows // scales.shape[0], cols // scales.shape[1])
    return codes.float() * scales.kron(torch.ones(height, width))[:rows, :cols]


def linear_weight(layer):
    codes = layer.weight.T if hasattr(layer, "processed_weight_dims") else layer.weight
    shape = len(codes), getattr(layer, "input_size", None) or layer.embedding_dim
    weight = decoded(codes, layer.weight_scale, *shape, getattr(layer, "weight_block_size", None))
    return weight * getattr(layer, "weight_global_scale", 1)


def expert_weights(layer):
    hidden, block = layer.hidden_size, getattr(layer, "weight_block_size", None)
    for name, cols in ("w13_weight", hidden), ("w2_weight", layer.intermediate_size_per_partition):
        codes = getattr(layer, f"{name}_packed", None)
        codes = getattr(layer, name) if codes is None else codes
        pairs = zip(codes, getattr(layer, f"{name}_scale"), strict=True)
        stack = torch.stack([decoded(*pair, codes.shape[1], cols, block) for pair in pairs])
        if (divisors := getattr(layer, f"{name}_global_scale", None)) is not None:
            stack /= divisors.view(len(stack), -1)[:, :1, None]  # vLLM keeps the gate's alone
        yield name, stack


class _Kernel:
    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        return F.linear(x, linear_weight(layer).to(x.dtype), bias)


def _fp8_codes(values, scale):
    return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


@contextlib.contextmanager
def _without_kernels(capability):
    def supports(needed, error=True, match_exact=False):
        found = capability == needed if match_exact else capability >= needed
        assert found or not error, f"needs compute capability {needed}"
        return found

    def no_experts_kernel(oracle):
        from vllm.model_executor.layers.fused_moe.oracle.base import RequantizationSourceExperts

        return oracle.placeholder_backend, RequantizationSourceExperts

    # vLLM has placeholders for kernels, which it uses for weights that it will quantize again.
    skip, placeholder = (
        "maybe_skip_for_requantization_source",
        requantization_source._FakeLinearKernel,
    )
    patches = [
        (base.LinearKernelOracle, skip, staticmethod(lambda: True)),
        (MoEKernelOracle, skip, classmethod(no_experts_kernel)),
        (placeholder, "process_weights_after_loading", _Kernel.process_weights_after_loading),
        (placeholder, "apply_weights", _Kernel.apply_weights),
        (placeholder, "config", mock.Mock()),
        (vllm._custom_ops, "scaled_fp8_quant", _fp8_codes),
        (
            compressed_tensors.CompressedTensorsConfig,
            "_check_scheme_supported",
            staticmethod(supports),
        ),
        (type(current_platform), "check_and_update_config", lambda *_: None),
        (CustomOp, "dispatch_forward", lambda op, *_, **__: op.forward_native),
        (torch.ops, "_C", mock.MagicMock()),
        (registry, "_run_in_subprocess", lambda inspect: inspect()),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch, create=patch[1] == "config"))
        yield


@functools.cache
def _start_one_rank():
    store = f"file://{_SCRATCH.name}/store"
    vllm.distributed.init_distributed_environment(1, 0, store, 0, "gloo")


@contextlib.contextmanager
def loaded(folder, capability=HOPPER, **options):
    """vLLM's model in fp32, as a GPU of that compute capability would get it."""
    with _without_kernels(capability):
        arguments = EngineArgs(
            str(folder), dtype="float32", enforce_eager=True, use_tqdm_on_load=False, **options
        )
        config = arguments.create_engine_config()
        loader = get_model_loader(config.load_config)
        with set_current_vllm_config(config), set_default_torch_dtype(torch.float32):
            _start_one_rank()
            vllm.distributed.destroy_model_parallel()  # its groups depend on the model
            vllm.distributed.initialize_model_parallel()
            model = loader.create_model(config, config.model_config)
            for parameter in model.parameters():  # so that one left unloaded shows
                if parameter.is_floating_point():
                    parameter.data.fill_(torch.nan)
            loader.load_weights(model, config.model_config)
            for layer in model.modules():
                if hasattr(layer, "scheme"):
                    layer.quant_method.process_weights_after_loading(layer)
            yield model


def weights_of(model):
    """Every parameter's values under vLLM's names, and the class that runs each quantized one."""
    weights, methods = {}, {}
    for name, layer in model.named_modules():
        own = dict(layer.named_parameters(recurse=False))
        if hasattr(layer, "scheme"):
            methods[name] = type(layer.scheme).__name__
            own = {"weight": linear_weight(layer)} | {n: p for n, p in own.items() if n == "bias"}
        elif isinstance(layer, RoutedExperts) and "w2_weight_scale" in own:
            methods[name] = type(layer.quant_method).__name__
            own = {n: p for n, p in own.items() if "bias" in n} | dict(expert_weights(layer))
        weights |= {f"{name}.{key}": value.data for key, value in own.items()}
    return weights, methods
