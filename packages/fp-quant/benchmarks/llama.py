"""A transformers Llama in llama.cpp, with every matrix in one of ggml's types."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path
from typing import Any

import ggml
import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor

_SILENCE = llama_cpp.llama_log_callback(lambda level, text, data: None)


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
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, not halves
            values = (
                values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        if values.ndim == 1:
            writer.add_tensor(theirs, values.numpy())
        else:
            kind = gguf.GGMLQuantizationType[scheme.upper()]
            writer.add_tensor(theirs, ggml.quantize(values, scheme).numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Llama:
    def __init__(self, model: Any, scheme: str) -> None:
        self._folder, self._vocabulary = tempfile.TemporaryDirectory(), model.config.vocab_size
        _write(model, scheme, path := Path(self._folder.name, "model.gguf"))
        llama_cpp.llama_log_set(_SILENCE, None)
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        if not self._model:
            raise RuntimeError(f"llama.cpp did not load the model in {scheme}.")
        settings = llama_cpp.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self._context = llama_cpp.llama_init_from_model(self._model, settings)

    def close(self) -> None:
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)
        self._folder.cleanup()

    def _feed(self, tokens: list[int]) -> np.ndarray:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama.cpp failed to decode.")
        logits = llama_cpp.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._vocabulary,))

    def logits(self, prompt: Tensor) -> np.ndarray:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        return self._feed(prompt[0].tolist())

    def seconds_per_token(self, prompt: Tensor, tokens: int) -> float:
        logits, start = self.logits(prompt), time.perf_counter()
        for _ in range(tokens):
            logits = self._feed([int(logits.argmax())])
        return (time.perf_counter() - start) / tokens
