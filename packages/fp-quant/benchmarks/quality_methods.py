"""SmolLM2 as each tool quantizes it: every linear layer but lm_head, with activations left alone.

Each function gives a model that computes in fp32, and the bits stored for each quantized weight.
"""

from __future__ import annotations

import ctypes
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from prepared import HUB_NAME, SMALL, cached, unquantized
from torch import Tensor, nn

from fewbits.fp_quant._cli.data.files import read_text
from fewbits.fp_quant._cli.data.windows import windows_of
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant._cli.measures import bits_of
from fewbits.fp_quant.hf import load_pretrained

CALIBRATION_WINDOWS = 20
Quantized = tuple[Any, float]


def windows(file: Path, count: int) -> Tensor:
    return windows_of(read_text(file), transformers.AutoTokenizer.from_pretrained(HUB_NAME), count)


def _layers(model: Any) -> dict[str, nn.Linear]:
    modules = model.model.named_modules(prefix="model")
    return {f"{name}.weight": each for name, each in modules if isinstance(each, nn.Linear)}


def _replaced(rounded: Callable[[str, Tensor], tuple[Tensor, int]]) -> Quantized:
    """``rounded`` takes a weight and its name, and gives its new values and their stored bytes."""
    model, size, count = unquantized(SMALL, torch.float32), 0, 0
    for name, layer in _layers(model).items():
        layer.weight.data, stored = rounded(name, layer.weight.data)
        size, count = size + stored, count + layer.weight.numel()
    return model, 8 * size / count


def _loaded(folder: Path) -> Quantized:
    model = load_pretrained(folder, dtype=torch.float32)
    return model, bits_of(model)


@dataclass
class Methods:
    """What takes long to make is kept in the cache, under names that begin with ``prefix``."""

    calibration: Path
    prefix: str

    def fewbits(self, *flags: str) -> Quantized:
        def write(out: Path) -> None:
            given = [f"{f}={self.calibration}" if f == "--calibrate" else f for f in flags]
            if status := main(["convert", HUB_NAME, str(out), *given]):
                sys.exit(status)

        return _loaded(cached(f"{self.prefix}/fewbits{''.join(flags)}", write))

    def llm_compressor(self, scheme: str) -> Quantized:
        """Its default GPTQ."""

        def write(out: Path) -> None:
            from datasets import Dataset
            from llmcompressor import oneshot
            from llmcompressor.modifiers.quantization import GPTQModifier

            ids = windows(self.calibration, CALIBRATION_WINDOWS)
            data = {"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()}
            oneshot(
                model=(model := unquantized(SMALL, torch.float32)),
                dataset=Dataset.from_dict(data),
                recipe=GPTQModifier(targets="Linear", scheme=scheme, ignore=["lm_head"]),
                num_calibration_samples=len(ids),
                max_seq_length=ids.shape[1],
            )
            model.save_pretrained(out, save_compressed=True)

        return _loaded(cached(f"{self.prefix}/llm-compressor-{scheme}", write))

    @cached_property
    def _importance(self) -> dict[str, Tensor]:
        """llama.cpp's importance matrix is the mean square of each layer's input channels."""

        def write(path: Path) -> None:
            model, means = unquantized(SMALL, torch.float32), {}
            for name, layer in _layers(model).items():
                means[name] = total = torch.zeros(layer.in_features)

                def add(_: nn.Module, inputs: tuple[Tensor], total: Tensor = total) -> None:
                    total += inputs[0].square().mean((0, 1)) / CALIBRATION_WINDOWS

                layer.register_forward_pre_hook(add)
            with torch.no_grad():
                for window in windows(self.calibration, CALIBRATION_WINDOWS):
                    model.model(window[None])
            torch.save(means, path)

        means: dict[str, Tensor] = torch.load(cached(f"{self.prefix}/importance.pt", write))
        return means

    def llama_cpp(self, kind: str) -> Quantized:
        """What llama-quantize makes, with its mix of types for each layer."""
        import gguf
        import llama
        import llama_cpp

        config = transformers.AutoConfig.from_pretrained(HUB_NAME)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
        entries = (llama_cpp.llama_model_imatrix_data * (len(self._importance) + 1))()
        for entry, (name, means) in zip(entries, self._importance.items(), strict=False):
            entry.name, entry.size = names.get_name(name, [".weight"]).encode(), len(means)
            entry.data = ctypes.cast(means.data_ptr(), ctypes.POINTER(ctypes.c_float))
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"]
        settings.imatrix, settings.nthread = entries, torch.get_num_threads()
        settings.token_embedding_type = gguf.GGMLQuantizationType.F32
        llama_cpp.llama_log_set(llama.SILENCE, None)
        with tempfile.TemporaryDirectory() as folder:
            source, out = llama.gguf_file(SMALL, "f32"), Path(folder, "out.gguf")
            if llama_cpp.llama_model_quantize(bytes(source), bytes(out), ctypes.byref(settings)):
                raise RuntimeError(f"llama.cpp did not quantize to {kind}.")
            stored = {tensor.name: tensor for tensor in gguf.GGUFReader(out).tensors}

            def rounded(name: str, weight: Tensor) -> tuple[Tensor, int]:
                tensor = stored[names.get_name(name, [".weight"])]
                values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
                order = llama.row_order(name, len(weight), config.head_dim)
                return values[order.argsort()], tensor.n_bytes

            return _replaced(rounded)


def torchao() -> Quantized:
    from kernel_benchmarks import torchao_nvfp4

    def rounded(_: str, weight: Tensor) -> tuple[Tensor, int]:
        packed = torchao_nvfp4(weight)
        parts = (getattr(packed, name) for name in packed.__tensor_flatten__()[0])
        return packed.dequantize(torch.float32), sum(part.nbytes for part in parts)

    return _replaced(rounded)


def bitsandbytes() -> Quantized:
    """NF4 with double quantization, which stores the scales in 8 bits."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    def rounded(_: str, weight: Tensor) -> tuple[Tensor, int]:
        codes, state = quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
        parts = codes, state.absmax, state.state2.absmax
        return dequantize_4bit(codes, state), sum(part.nbytes for part in parts)

    return _replaced(rounded)
