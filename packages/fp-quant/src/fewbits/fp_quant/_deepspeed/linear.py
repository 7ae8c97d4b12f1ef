"""QuantizedLinear and OptimizedLinear."""

from __future__ import annotations

import contextlib
import functools
import json
import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from fewbits.kernels import packed_linear

from .._internals import are_ops_intercepted, is_managed_by_fsdp
from .._tensor.matmul import autocast_input
from .._validation import check_version, is_dense, prefix_errors
from .config import LoRAConfig, QuantizationConfig, check_lora_config
from .layout import Layout
from .parameter import FORMAT_VERSION, QuantizedParameter, compute_device
from .sharding import Shards, mesh_of, shard_adapters, shard_base

# With shorter blocks, the fused matmul's scales would outweigh the expanded weight.
_SHORTEST_FUSED_BLOCK = 8
# Formats of one width have the same size, so a state dict names the format in an entry of its own.
_PACKING = "_packing"
_LONGEST_PACKING = 1024
# Each layer's scales as the fused matmul takes them. They are kept here so as not to be pickled.
_block_scales: WeakKeyDictionary[nn.Module, Tensor] = WeakKeyDictionary()


def _is_fused(layout: Layout) -> bool:
    return layout.block % _SHORTEST_FUSED_BLOCK == 0


def _cached_scales(layer: nn.Linear, layout: Layout) -> Tensor | None:
    """None where the check would wait for a GPU or break a graph, or FSDP2 frees the weight."""
    weight = layer.weight
    if is_compiling() or are_ops_intercepted() or not _is_fused(layout):
        return None
    if not (isinstance(weight, QuantizedParameter) and weight.is_cpu):
        return None
    scales = _block_scales[layer] = layout.block_scales(weight.data, _block_scales.get(layer))
    return scales


class _PackedMatmul(torch.autograd.Function):
    """Keeps only the parameter's own bytes for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        data: Tensor,
        scales: Tensor | None,
        layout: Layout,
        transposed: bool,
    ) -> Tensor:
        ctx.save_for_backward(data)
        ctx.layout, ctx.transposed = layout, transposed
        if _is_fused(layout):
            return packed_linear(x, layout.as_matrix(data, scales), bias, transposed=transposed)
        weight = layout.unpack(data, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            out = x.float() @ (weight if transposed else weight.T)
        return (out if bias is None else out + bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = _matmul(grad, None, *ctx.saved_tensors, None, ctx.layout, not ctx.transposed)
        if ctx.needs_input_grad[1]:
            grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32)
        return grad_x, grad_bias, None, None, None, None


_matmul: Callable[..., Tensor] = _PackedMatmul.apply


def _describe(layout: Layout) -> list[Any]:
    return [FORMAT_VERSION, layout.scheme._spec, list(layout.shape)]


def _read_packing(packing: Any) -> list[Any]:
    if (
        is_dense(packing)
        and packing.dtype == torch.uint8
        and packing.ndim == 1
        and not packing.is_meta
    ):
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(bytes(packing[:_LONGEST_PACKING].tolist())):
                case [_, str(), list()] as fields:
                    return list(fields)
    raise ValueError("its format is damaged")


def _check_packing(layout: Layout, packing: Tensor | None, key: str) -> None:
    if packing is None:
        raise ValueError(f"{key!r} is packed, but {key + _PACKING!r}, its format, is missing.")
    with prefix_errors(f"load_state_dict: cannot use {key!r}"):
        theirs, ours = _read_packing(packing), _describe(layout)
        check_version(theirs[0], FORMAT_VERSION)
    if theirs != ours:
        raise ValueError(f"{key!r} is packed as {theirs[1:]}, but the layer is {ours[1:]}.")


def _prepare_to_load(
    weight: QuantizedParameter, incoming: Tensor, packing: Tensor | None, key: str
) -> Tensor:
    """Where only one of the two is packed, packs the other; returns what to copy in."""
    layout = weight._layout
    if incoming.dtype == torch.uint8:
        layout = layout or weight.quantizer._plan(weight)
        _check_packing(layout, packing, key)
        groups = layout.as_groups(incoming)
    elif layout is not None and incoming.shape == layout.shape:
        groups = layout.pack(incoming, repr(key))
    else:
        return incoming
    weight.quantizer._remember(layout, groups)
    if weight.dtype != torch.uint8:
        weight.data = weight.new_empty(groups.numel(), dtype=torch.uint8)
    return groups.view(-1)


class _BaseLinear(nn.Linear):
    """A linear layer whose weight may be a QuantizedParameter."""

    _shards: Shards | None = None

    def _freeze(self, config: QuantizationConfig) -> None:
        self.quantization_config = config
        self.weight = weight = QuantizedParameter(self.weight, quantization_config=config)
        if weight._layout is None:  # or the layer would quietly run unquantized
            weight.quantizer._require_source_dtype(weight)

    def _layout(self) -> Layout | None:
        if isinstance(self.weight, QuantizedParameter):
            return self.weight._layout
        return None if self._shards is None else self._shards.layout

    @property
    def weight_packing(self) -> Tensor | None:
        """The state dict's entry. Distributed checkpoints look for an attribute of its name."""
        layout = self._layout()
        if layout is None:
            return None
        text = json.dumps(_describe(layout)).encode()
        return torch.tensor(list(text), dtype=torch.uint8, device="cpu")

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 puts bare bytes in the weight's place, so the layer remembers what they mean."""
        if name == "weight" and self._shards is None and hasattr(value, "device_mesh"):
            if isinstance(self.weight, QuantizedParameter) and self._layout() is None:
                warnings.warn(
                    f"This layer's weight is on {self.weight.device} and is not packed yet, so its "
                    f"shards never will be. Move it to {compute_device()} before sharding it.",
                    stacklevel=2,
                )
            self._shards = Shards(self._layout(), value.device_mesh, value.placements)
        super().__setattr__(name, value)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        before = self.weight
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        # to_empty() puts a plain parameter in the weight's place.
        if isinstance(before, QuantizedParameter) and type(self.weight) is nn.Parameter:
            self.weight = QuantizedParameter._wrap(self.weight, before.quantizer)
        return self

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(self.weight, QuantizedParameter) and self.weight.dtype != torch.uint8:
            with torch.inference_mode(False):
                self.weight._pack_if_on_compute_device()  # plain values were put in without a move
        layout = self._layout()
        if layout is None:
            return F.linear(input, self.weight, self.bias)
        data, scales = self.weight.detach(), _cached_scales(self, layout)
        return _matmul(autocast_input(input), self.bias, data, scales, layout, False)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (packing := self.weight_packing) is not None:
            destination[prefix + "weight" + _PACKING] = packing

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        key, weight = prefix + "weight", self.weight
        if isinstance(weight, QuantizedParameter) and key in state_dict:
            packing = state_dict.pop(key + _PACKING, None)
            state_dict[key] = _prepare_to_load(weight, state_dict[key], packing, key)
            if local_metadata.get("assign_to_params_buffers"):
                state_dict[key] = QuantizedParameter(state_dict[key], quantizer=weight.quantizer)
        elif self._shards is not None:
            self._shard_entries(self._shards, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    def _shard_entries(self, shards: Shards, state_dict: dict[str, Any], prefix: str) -> None:
        """Lets every rank load the same whole state dict, and keep its own part."""
        key, layout = prefix + "weight", shards.layout
        if layout is not None and key in state_dict:
            incoming, packing = state_dict[key], state_dict.pop(key + _PACKING, None)
            if incoming.dtype == torch.uint8:
                _check_packing(layout, packing, key)
            elif incoming.shape == layout.shape:
                state_dict[key] = layout.pack(incoming, repr(key)).view(-1)
        for name, parameter in self.named_parameters():
            owner = self.get_submodule(name.rpartition(".")[0])
            # FSDP2 may have gathered it, or have been told to ignore it.
            is_managed = is_managed_by_fsdp(owner)
            if prefix + name in state_dict and (is_managed or hasattr(parameter, "device_mesh")):
                state_dict[prefix + name] = shards.own_part(state_dict[prefix + name])


class QuantizedLinear(_BaseLinear):
    """``nn.Linear`` with a QuantizedParameter for a weight. It loads plain or packed weights."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        bias: bool = False,
        quantization_config: QuantizationConfig | None = None,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(input_dim, output_dim, bias, device, dtype)
        self._freeze(quantization_config or QuantizationConfig())


class LoRAOptimizedLinear(_BaseLinear):
    """A frozen base, quantized if there is a config, plus trainable low-rank adapters."""

    _mesh: Any = None

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        bias: bool,
        lora_config: LoRAConfig,
        quantization_config: QuantizationConfig | None,
        device: torch.device | str | None,
        dtype: torch.dtype,
        linear_cls: type[nn.Linear],
    ) -> None:
        check_lora_config(lora_config)
        super().__init__(input_dim, output_dim, bias, device or compute_device(), dtype)
        nn.init.xavier_uniform_(self.weight)
        self.requires_grad_(False)
        if quantization_config is not None:
            self._freeze(quantization_config)
        self.lora_config, self._linear_cls, self._dtype = lora_config, linear_cls, dtype
        self.lora_scaling_factor = lora_config.lora_alpha / lora_config.lora_r
        if lora_config.base_weight_sharding > 1:
            self._mesh = mesh_of(lora_config.base_weight_sharding, self.weight.device)
            self._shards = shard_base(self, self._layout(), self._mesh)
        if not lora_config.delay_lora_init:
            self.init_lora()

    def init_lora(self) -> None:
        """Makes fresh adapters, which at first add nothing."""
        rank, device = self.lora_config.lora_r, self.weight.device
        adapter = functools.partial(self._linear_cls, bias=False, device=device, dtype=self._dtype)
        self.lora_weight_1 = adapter(self.in_features, rank)
        self.lora_weight_2 = adapter(rank, self.out_features)
        nn.init.zeros_(self.lora_weight_2.weight)
        if self._mesh is not None:
            shard_adapters([self.lora_weight_1, self.lora_weight_2], self._mesh)

    def forward(self, input: Tensor) -> Tensor:
        if not hasattr(self, "lora_weight_1"):
            raise RuntimeError("With delay_lora_init=True, call init_lora() before the layer runs.")
        update: Tensor = self.lora_weight_2(self.lora_weight_1(input))
        return super().forward(input) + self.lora_scaling_factor * update


class OptimizedLinear(nn.Module):
    """Builds the layer that the configs ask for: plain, quantized, or with LoRA adapters."""

    def __new__(  # type: ignore[misc]
        cls,
        input_dim: int,
        output_dim: int,
        bias: bool = False,
        lora_config: LoRAConfig | None = None,
        quantization_config: QuantizationConfig | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
        linear_cls: type[nn.Linear] = nn.Linear,
    ) -> nn.Linear:
        for config, kind in (lora_config, LoRAConfig), (quantization_config, QuantizationConfig):
            if config is not None and not isinstance(config, kind):
                raise ValueError(f"OptimizedLinear: expected a {kind.__name__}, not {config!r}.")
        sizes = input_dim, output_dim, bias
        if lora_config is not None:
            configs = lora_config, quantization_config
            return LoRAOptimizedLinear(*sizes, *configs, device, dtype, linear_cls)
        if quantization_config is None:
            return linear_cls(input_dim, output_dim, bias=bias, device=device, dtype=dtype)
        if linear_cls is not nn.Linear:
            raise NotImplementedError("OptimizedLinear: a quantized layer takes no linear_cls.")
        return QuantizedLinear(*sizes, quantization_config, dtype, device)
