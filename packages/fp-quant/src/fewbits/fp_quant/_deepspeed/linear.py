"""DeepSpeed's linear layers. Users' pickles name them and this module."""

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

from .._internals import are_ops_intercepted, is_managed_by_fsdp
from .._tensor.matmul import autocast_input
from .._validation import check_version, is_dense, prefix_errors
from .config import (
    LoRAConfig,
    QuantizationConfig,
    check_configs,
    has_own_targets,
    is_next_offloaded,
    is_target,
)
from .layout import Layout
from .matmul import frozen_matmul, is_fused
from .parameter import FORMAT_VERSION, QuantizedParameter, compute_device
from .sharding import Shards, mesh_of, shard_adapters, shard_base

# Formats of one width have the same size, so a state dict names the format in an entry of its own.
_PACKING = "_packing"
_LONGEST_PACKING = 1024
# Each layer's scales as the fused matmul takes them. They are kept here so as not to be pickled.
_block_scales: WeakKeyDictionary[nn.Module, Tensor] = WeakKeyDictionary()


def _cached_scales(layer: nn.Linear, layout: Layout) -> Tensor | None:
    """None where the check would wait for a GPU or break a graph, or FSDP2 frees the weight."""
    weight = layer.weight
    if is_compiling() or are_ops_intercepted() or not is_fused(layout):
        return None
    if not (isinstance(weight, QuantizedParameter) and weight.is_cpu):
        return None
    scales = _block_scales[layer] = layout.block_scales(weight.data, _block_scales.get(layer))
    return scales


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
    # Where a layer computes whose weight stays on the CPU.
    _offloaded_from: torch.device | None = None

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

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        def convert(t: Tensor) -> Tensor:
            moved = fn(t)
            return moved.data if isinstance(moved, QuantizedParameter) and moved.is_meta else moved

        before = self.weight
        super()._apply(convert, *args, **kwargs)  # type: ignore[no-untyped-call]
        # to_empty() or a move to meta puts a plain parameter in the weight's place.
        if isinstance(before, QuantizedParameter) and type(self.weight) is nn.Parameter:
            self.weight = QuantizedParameter._wrap(self.weight, before.quantizer)
        return self

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(self.weight, QuantizedParameter) and self.weight.dtype != torch.uint8:
            with torch.inference_mode(False):  # Plain values were put in without a move.
                if self._offloaded_from is None:
                    self.weight._pack_if_on_compute_device()
                else:
                    self.weight._pack()
        if not input.is_floating_point():
            raise TypeError(
                f"The input is {input.dtype}. If the model casts it to the dtype of this layer's "
                "weight, which may be packed bytes, leave the layer out of target_mods."
            )
        layout = self._layout()
        is_elsewhere = self._offloaded_from is not None and self.weight.device != input.device
        if layout is None and not is_elsewhere:
            return F.linear(input, self.weight, self.bias)
        scales = None if layout is None or is_elsewhere else _cached_scales(self, layout)
        data = self.weight.detach()
        return frozen_matmul(autocast_input(input), self.bias, data, scales, layout, False)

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
    disabled = False

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        bias: bool = False,
        lora_config: LoRAConfig | None = None,
        quantization_config: QuantizationConfig | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
        linear_cls: type[nn.Linear] = nn.Linear,
    ) -> None:
        if lora_config is None:
            raise ValueError("LoRAOptimizedLinear needs a lora_config. Or use OptimizedLinear.")
        check_configs("LoRAOptimizedLinear", lora_config, quantization_config)
        super().__init__(input_dim, output_dim, bias, device or compute_device(), dtype)
        nn.init.xavier_uniform_(self.weight)
        self._set_up(lora_config, quantization_config, linear_cls)
        if not lora_config.delay_lora_init:
            self.init_lora()

    def _set_up(
        self,
        config: LoRAConfig,
        quantization: QuantizationConfig | None,
        linear_cls: type[nn.Linear],
    ) -> None:
        """Freezes, packs, shards and offloads the weight of a plain layer."""
        self.lora_config, self._linear_cls, self._dtype = config, linear_cls, self.weight.dtype
        self.lora_scaling_factor = config.lora_alpha / config.lora_r
        offload, device = is_next_offloaded(config, self.weight.numel()), self.weight.device
        self.requires_grad_(False)
        if quantization is not None:
            self._freeze(quantization)
        if config.base_weight_sharding > 1:
            self._mesh = mesh_of(config.base_weight_sharding, device)
            self._shards = shard_base(self, self._layout(), self._mesh, offload=offload)
        elif offload and not self.weight.is_meta:
            self.weight.data = self.weight.data.cpu()
        self._offloaded_from = device if offload else None

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        if self._offloaded_from is None:
            return super()._apply(fn, *args, **kwargs)
        # FSDP2 offloads the bias too.
        staying = [self.weight] if self._mesh is None else [self.weight, self.bias]
        self._offloaded_from = fn(torch.empty(0, device=self._offloaded_from)).device

        def convert(t: Tensor) -> Tensor:
            if not any(t is each for each in staying):
                return fn(t)
            like = fn(torch.empty(0, dtype=t.dtype, device="cpu"))
            if like.is_cpu:
                return fn(t)
            return torch.empty_like(t, device="cpu") if t.is_meta else t.to(like.dtype)

        return super()._apply(convert, *args, **kwargs)

    def init_lora(self) -> None:
        """Makes fresh adapters, which at first add nothing. A disabled layer gets none."""
        if self.disabled:
            return
        rank, device = self.lora_config.lora_r, self._offloaded_from or self.weight.device
        adapter = functools.partial(self._linear_cls, bias=False, device=device, dtype=self._dtype)
        self.lora_weight_1 = adapter(self.in_features, rank)
        self.lora_weight_2 = adapter(rank, self.out_features)
        nn.init.zeros_(self.lora_weight_2.weight)
        if self._mesh is not None:
            shard_adapters([self.lora_weight_1, self.lora_weight_2], self._mesh)

    def disable(self) -> None:
        """Removes the adapters. Unless it is sharded, the base weight is also unpacked."""
        self.disabled = True
        if hasattr(self, "lora_weight_1"):
            del self.lora_weight_1, self.lora_weight_2
        if isinstance(self.weight, QuantizedParameter):
            self.weight = nn.Parameter(self.weight.dequantized(), requires_grad=False)

    def full_weight(self) -> Tensor:
        """The base weight's values. If it is sharded, every rank must call this."""
        weight: Any = self.weight
        data: Tensor = weight.data
        data = data.to(self._offloaded_from or data.device)
        data = data.full_tensor() if hasattr(data, "full_tensor") else data
        return data if (layout := self._layout()) is None else layout.unpack(data)

    def forward(self, input: Tensor) -> Tensor:
        if self.disabled:
            return super().forward(input)
        if not hasattr(self, "lora_weight_1"):
            raise RuntimeError("With delay_lora_init=True, call init_lora() before the layer runs.")
        base = super().forward(input)
        update: Tensor = self.lora_weight_2(self.lora_weight_1(input))
        return base + self.lora_scaling_factor * update

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Here a layer learns its name. What was saved with adapters keeps them."""
        config = self.lora_config
        is_base = (
            prefix + "weight" in state_dict and prefix + "lora_weight_1.weight" not in state_dict
        )
        if is_base and has_own_targets(config) and not is_target(config, prefix.removesuffix(".")):
            self.disable()
        super()._load_from_state_dict(state_dict, prefix, *rest)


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
        check_configs("OptimizedLinear", lora_config, quantization_config)
        sizes = input_dim, output_dim, bias
        if lora_config is not None:
            configs = lora_config, quantization_config
            return LoRAOptimizedLinear(*sizes, *configs, device, dtype, linear_cls)
        if quantization_config is None:
            return linear_cls(input_dim, output_dim, bias=bias, device=device, dtype=dtype)
        if linear_cls is not nn.Linear:
            raise NotImplementedError("OptimizedLinear: a quantized layer takes no linear_cls.")
        return QuantizedLinear(*sizes, quantization_config, dtype, device)
