"""FP_Quantize, and the class that it derives from."""

from __future__ import annotations

import abc
import math
from typing import Any

import torch
from torch import Tensor

from fewbits.kernels import Key

from .config import QuantizationConfig
from .layout import SCALE_BYTES, Layout, group_scheme


class SourceDtypeError(TypeError, AssertionError):
    """DeepSpeed asserts here, so its users catch AssertionError."""


def _write_to(values: Tensor, fp_out: Tensor | None) -> Tensor:
    if fp_out is None:
        return values
    if fp_out.numel() != values.numel():
        raise ValueError(
            f"FP_Quantize: fp_out must hold {values.numel()} values, not {fp_out.numel()}."
        )
    return fp_out.copy_(values.view(fp_out.shape))


class Quantizer(abc.ABC):
    """The base class of quantizers whose values share a scale in groups of ``group_size``."""

    def __init__(self, group_size: int = 512) -> None:
        self.group_size = group_size

    @abc.abstractmethod
    def quantize(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor]: ...

    @abc.abstractmethod
    def dequantize(self, input_q: Tensor) -> Tensor: ...


class FP_Quantize(Quantizer):  # noqa: N801 (DeepSpeed's name)
    """Packs a tensor, and remembers its shape and format to unpack it: one tensor at a time.

    ``q_bits`` and ``q_mantisa_bits`` (DeepSpeed's spelling) default to the config when quantizing,
    and afterwards to what was used.
    """

    def __init__(self, quantization_config: QuantizationConfig | None = None) -> None:
        if not isinstance(quantization_config, QuantizationConfig | None):
            raise TypeError(
                f"FP_Quantize: expected a QuantizationConfig, not {quantization_config!r}."
            )
        self.q_config = quantization_config or QuantizationConfig()
        self._layout: Layout | None = None
        self._scales: Tensor | None = None

    @property
    def group_size(self) -> int:  # type: ignore[override]
        return self.q_config.group_size

    @property
    def scale(self) -> Tensor | None:
        """The bytes of ``get_scales()``, as ``return_meta_tensor`` gives them."""
        return None if self._scales is None else self._scales.view(torch.uint8)

    def to(self, device: torch.device | str | int) -> None:
        """Moves the multipliers that it remembers."""
        if self._scales is not None:
            self._scales = self._scales.to(device=device)

    def _plan(
        self, x: Tensor, q_bits: int | None = None, mantissa_bits: int | None = None
    ) -> Layout:
        config = self.q_config
        if config.q_dtype != torch.uint8:
            raise NotImplementedError(
                f"FP_Quantize: q_dtype must be torch.uint8, not {config.q_dtype}."
            )
        q_bits = config.q_bits if q_bits is None else q_bits
        if mantissa_bits is None and q_bits == config.q_bits:
            mantissa_bits = config.mantissa_bits
        scheme = group_scheme(q_bits, mantissa_bits, config.group_size)
        return Layout(scheme, tuple(x.shape), x.dtype)

    def _remember(self, layout: Layout, groups: Tensor) -> None:
        self._layout, self._scales = layout, layout.split(groups)[1]

    def _require_source_dtype(self, x: Tensor) -> None:
        if x.dtype != self.q_config.source_dtype:
            raise SourceDtypeError(
                f"The data is {x.dtype}, but the config quantizes {self.q_config.source_dtype}. "
                f"Cast it, or pass QuantizationConfig(source_dtype={x.dtype})."
            )

    def quantize(
        self,
        input: Tensor,
        q_bits: int | None = None,
        q_mantisa_bits: int | None = None,
        stochastic_mode: bool = False,
        return_meta_tensor: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """uint8 [groups, bytes]: each group's codes, then its fp32 multiplier. Ties go to even.

        ``return_meta_tensor`` gives 8-bit codes in the input's shape, and the multipliers' bytes.
        ``stochastic_mode`` rounds without bias, by a key that it draws from torch's CPU generator.
        """
        layout = self._plan(input, q_bits, q_mantisa_bits)
        self._require_source_dtype(input)
        if return_meta_tensor and layout.scheme.element.bits != 8:
            raise ValueError("FP_Quantize: return_meta_tensor=True needs q_bits=8.")
        rounding: dict[str, Any] = {}
        if stochastic_mode:
            key = Key(torch.randint(2**32, (2,), device="cpu"))
            rounding = {"rounding": "stochastic", "key": key}
        groups = layout.pack(input, "FP_Quantize: the input", **rounding)
        self._remember(layout, groups)
        if return_meta_tensor:
            codes, scales = layout.split(groups)
            return codes.reshape(-1)[: input.numel()].reshape(input.shape), scales.view(torch.uint8)
        return groups

    def get_scales(self) -> Tensor:
        """The fp32 multipliers of the last tensor quantized, as [groups, 1]."""
        if self._scales is None:
            raise RuntimeError("FP_Quantize: call quantize() before get_scales().")
        return self._scales

    def _groups(
        self, data: Tensor, q_bits: int | None, mantissa_bits: int | None, scale: Tensor | None
    ) -> tuple[Layout, Tensor]:
        layout = self._layout
        if layout is None:
            raise RuntimeError("FP_Quantize: call quantize() before dequantizing.")
        element = layout.scheme.element
        if q_bits not in (None, element.bits) or mantissa_bits not in (None, element.mantissa_bits):
            raise ValueError(
                f"FP_Quantize: the data was quantized with q_bits={element.bits} and "
                f"q_mantisa_bits={element.mantissa_bits}, not {q_bits} and {mantissa_bits}."
            )
        if scale is not None:
            sizes = math.prod(layout.shape), layout.groups * SCALE_BYTES
            if element.bits != 8 or (data.numel(), scale.nbytes) != sizes:
                raise ValueError("FP_Quantize: scale= takes the pair from return_meta_tensor=True.")
            padded = torch.nn.functional.pad(data.reshape(-1), (0, -sizes[0] % layout.group_size))
            scale_bytes = scale.contiguous().view(torch.uint8).view(-1, SCALE_BYTES)
            data = torch.cat([padded.view(-1, layout.group_size), scale_bytes], dim=1)
        return layout, layout.as_groups(data)

    def dequantize(
        self,
        input_q: Tensor,
        fp_out: Tensor | None = None,
        q_bits: int | None = None,
        q_mantisa_bits: int | None = None,
        scale: Tensor | None = None,
    ) -> Tensor:
        """The values in their original shape and dtype, or written to ``fp_out``."""
        layout, groups = self._groups(input_q, q_bits, q_mantisa_bits, scale)
        return _write_to(layout.unpack(groups, None if fp_out is None else fp_out.dtype), fp_out)

    def selective_dequantize(
        self,
        input_q: Tensor,
        indexes: Tensor,
        fp_out: Tensor | None = None,
        q_bits: int | None = None,
        q_mantisa_bits: int | None = None,
        scale: Tensor | None = None,
    ) -> Tensor:
        """``dequantize(input_q)[indexes]``, decoding only the groups that those entries touch."""
        layout, groups = self._groups(input_q, q_bits, q_mantisa_bits, scale)
        if not layout.shape or indexes.ndim != 1 or indexes.dtype not in (torch.int32, torch.int64):
            raise ValueError("selective_dequantize: indexes must be a 1-D int32 or int64 tensor.")
        count, *entry_shape = layout.shape
        dtype = layout.dtype if fp_out is None else fp_out.dtype
        values = groups.new_empty((len(indexes), *entry_shape), dtype=dtype)
        size = math.prod(entry_shape)
        for entry, index in zip(values, indexes.tolist(), strict=True):
            if not -count <= index < count:
                raise IndexError(f"selective_dequantize: index {index} is outside {count} entries.")
            first, offset = divmod(index % count * size, layout.group_size)
            touched = groups[first : first + math.ceil((offset + size) / layout.group_size)]
            entry.view(-1).copy_(layout.expand(touched, dtype)[offset : offset + size])
        return _write_to(values, fp_out)
