"""A transformers Llama in llama.cpp, with every matrix in one of ggml's types."""

from __future__ import annotations

import ctypes
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ggml
import gguf
import llama_cpp
import numpy as np
import torch
from prepared import cached, unquantized
from torch import Tensor

SILENCE = llama_cpp.llama_log_callback(lambda level, text, data: None)


def row_order(name: str, rows: int, head_dim: int) -> Tensor:
    """Of a weight in a GGUF file. llama.cpp's rotary embedding pairs neighbours, not halves."""
    order = torch.arange(rows)
    is_rotated = name.endswith(("q_proj.weight", "k_proj.weight"))
    return order.view(-1, 2, head_dim // 2).mT.flatten() if is_rotated else order


def _write(model: Any, scheme: str, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        theirs, values = names.get_name(name, [".weight"]), parameter.detach().float()
        values = values[row_order(name, len(values), config.head_dim)]
        if values.ndim == 1 or scheme == "f32":
            writer.add_tensor(theirs, values.numpy())
        else:
            kind = gguf.GGMLQuantizationType[scheme.upper()]
            writer.add_tensor(theirs, ggml.quantize(values, scheme).numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(name: str, scheme: str) -> Path:
    return cached(f"{name}-{scheme}.gguf", lambda path: _write(unquantized(name), scheme, path))


def instruction_set() -> str:
    """The widest instruction set that llama.cpp was built with."""
    features = llama_cpp.llama_print_system_info().decode()
    return next(
        (name for name in ("AVX512", "AVX2", "NEON") if f"{name} = 1" in features), "scalar"
    )


class Llama:
    """Greedy decoding of sequences of one length. Loading repacks the weights."""

    def __init__(self, path: Path, prompt: Tensor, room: int, *, flash_attention: bool) -> None:
        llama_cpp.llama_log_set(SILENCE, None)
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        if not self._model:
            raise RuntimeError(f"llama.cpp did not load {path}.")
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(
            llama_cpp.llama_model_get_vocab(self._model)
        )
        settings = llama_cpp.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.n_seq_max, settings.flash_attn_type = len(prompt), int(flash_attention)
        settings.n_ctx = len(prompt) * max(512, prompt.shape[1] + room)
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._batch = llama_cpp.llama_batch_init(prompt.numel(), 0, 1)
        self._name = f"{path.stem}-{'flash' if flash_attention else 'plain'}"
        self._prompt, self._past = prompt.tolist(), 0
        self.logits = np.empty((0, self._vocabulary), np.float32)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def _feed(self, sequences: Sequence[Sequence[int]]) -> None:
        batch, length = self._batch, len(sequences[0])
        batch.n_tokens = len(sequences) * length
        for sequence, tokens in enumerate(sequences):
            for offset, token in enumerate(tokens):
                at = sequence * length + offset
                batch.token[at], batch.pos[at] = token, self._past + offset
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
                batch.logits[at] = offset == length - 1
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp failed to decode.")
        self._past += length
        shape = len(sequences), self._vocabulary
        self.logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)

    def seconds_for_prompt(self) -> float:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        self._past, start = 0, time.perf_counter()
        self._feed(self._prompt)
        self.logits.argmax(1)
        return time.perf_counter() - start

    def read_prompt(self) -> None:
        """A long prompt takes a minute, so its cache is kept in a file."""
        *start, last = self._prompt[0]
        if len(start) < 1000:
            self.seconds_for_prompt()
            return
        tokens = (llama_cpp.llama_token * len(start))(*start)

        def write(path: Path) -> None:
            self._feed([start])
            llama_cpp.llama_state_save_file(self._context, bytes(path), tokens, len(start))

        path = cached(f"{self._name}-{llama_cpp.__version__}-{zlib.crc32(tokens):x}", write)
        count = ctypes.byref(ctypes.c_size_t())
        if not llama_cpp.llama_state_load_file(
            self._context, bytes(path), tokens, len(start), count
        ):
            raise RuntimeError(f"llama.cpp did not load {path}.")
        self._past = len(start)
        self._feed([[last]])

    def seconds_per_token(self, tokens: int) -> float:
        """Goes on from the last token."""
        start = time.perf_counter()
        for _ in range(tokens):
            self._feed(self.logits.argmax(1)[:, None].tolist())
        return (time.perf_counter() - start) / tokens
