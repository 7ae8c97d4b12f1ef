"""Answers a call of a causal language model with the kernels' decoder."""

from __future__ import annotations

import dataclasses
import math
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast

from fewbits.kernels._decoder import Batch, Decoder, Op, Weight

from ..conditions import is_unmodified
from .caches import Room
from .describe import UnsupportedError, describe

# transformers has renamed the argument, and the output's field with it.
_FIELDS = {field.name for field in dataclasses.fields(CausalLMOutputWithPast)}
CACHE = "cache" if "cache" in _FIELDS else "past_key_values"
_ARGUMENTS = {
    *("input_ids", "attention_mask", "position_ids", CACHE),
    *("use_cache", "logits_to_keep", "return_dict"),
    "tokenizer",  # which generate passes on, and no layer reads
}
_LONGEST_UNQUANTIZED = 128


def _tokens_of(args: tuple[Any, ...], named: dict[str, Any], device: torch.device) -> Tensor:
    for name in named.keys() - _ARGUMENTS:
        if not (named[name] is None or (named[name] is False and name.startswith("output_"))):
            raise UnsupportedError(f"the call passes {name}")
    if len(args) + ("input_ids" in named) != 1:
        raise UnsupportedError("the call passes more or less than input_ids by position")
    tokens = args[0] if args else named["input_ids"]
    if not (
        type(tokens) is Tensor
        and tokens.ndim == 2
        and tokens.dtype in (torch.int64, torch.int32)
        and tokens.device == device
        and tokens.numel()
    ):
        raise UnsupportedError(f"input_ids is not a matrix of integers on {device}")
    return (tokens if tokens.dtype is torch.int64 else tokens.long()).contiguous()


def _is_mostly_packed(ops: list[Op]) -> bool:
    weights = [field for op in ops for field in op if isinstance(field, Weight)]
    packed = sum(math.prod(w.shape) for w in weights if not isinstance(w.matrix, Tensor))
    return 2 * packed > sum(math.prod(w.shape) for w in weights)


class Program:
    """A model as it was when it was read. Its owner must check that it has not changed."""

    def __init__(self, model: Any) -> None:
        ops = describe(model)
        try:
            self.decoder = Decoder(ops, model.model.embed_tokens.weight.dtype)
        except ValueError as error:
            raise UnsupportedError(str(error).removeprefix("decoder: ").rstrip(".")) from None
        self._device = self.decoder.geometry.device
        self._config, self._rotary = model.config, model.model.rotary_emb
        self._longest_prompt = math.inf if _is_mostly_packed(ops[1:-1]) else _LONGEST_UNQUANTIZED
        is_sparse = "Moe" in type(model).__name__
        self._output: Any = MoeCausalLMOutputWithPast if is_sparse else CausalLMOutputWithPast
        self._rooms: weakref.WeakKeyDictionary[Any, Room] = weakref.WeakKeyDictionary()

    def require_speed(self) -> None:
        if self.decoder.obstacle:
            raise UnsupportedError(self.decoder.obstacle)

    def __call__(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """If it raises, the cache holds what it held before."""
        tokens = _tokens_of(args, named, self._device)
        sequences, length = tokens.shape
        if length > 1 and self.decoder.is_graph:
            raise UnsupportedError("a GPU reads a prompt as usual")
        if length > 1 and sequences * length > self._longest_prompt:
            raise UnsupportedError("torch reads a long prompt faster with unquantized weights")
        keep = named.get("logits_to_keep", 0)
        if type(keep) is not int or keep < 0:
            raise UnsupportedError("logits_to_keep is not a count")
        cache = self._cache_of(named)
        past = cache.get_seq_length()
        if (mask := named.get("attention_mask")) is not None:
            mask = self._matrix("attention_mask", mask, torch.bool, (sequences, past + length))
        if (positions := named.get("position_ids")) is None:
            positions = torch.arange(past, past + length, device=self._device)[None]
        elif isinstance(positions, Tensor) and positions.is_floating_point():
            raise UnsupportedError("position_ids are not integers")
        positions = self._matrix(
            "position_ids", positions, torch.int64, (sequences, length), (1, length)
        )
        rotation = self._rotation(positions)
        try:
            room = self._room(cache, sequences, length)
            batch = Batch(
                tokens, positions, mask, room.past, min(keep or length, length), *rotation
            )
            logits = self.decoder.run(batch, room.bound)
        except RuntimeError as error:  # which includes running out of GPU memory
            if not self.decoder.is_graph:
                raise
            self._give_up(f"the CUDA graph failed ({str(error).splitlines()[0]})")
        room.advance(cache, length)
        # Its constructor would take as long as all our checks. The other fields default to None.
        output = self._output.__new__(self._output)
        output["logits"], output[CACHE] = logits, cache
        as_dict = named.get("return_dict")
        return output if (self._config.return_dict if as_dict is None else as_dict) else output[:]

    def close(self) -> None:
        for room in list(self._rooms.values()):
            room.settle()

    def _give_up(self, reason: str) -> NoReturn:
        """Frees the graphs, and leaves all later calls to transformers."""
        self.close()
        self._rooms.clear()
        self.decoder.obstacle = reason
        raise UnsupportedError(reason)

    def _matrix(
        self, name: str, value: Any, dtype: torch.dtype, *shapes: tuple[int, ...]
    ) -> Tensor:
        if type(value) is not Tensor or value.device != self._device or value.shape not in shapes:
            raise UnsupportedError(f"{name} is not a tensor of shape {shapes[0]} on {self._device}")
        return (value if value.dtype is dtype else value.to(dtype)).contiguous()

    def _cache_of(self, named: dict[str, Any]) -> Any:
        cache, use_cache = named.get(CACHE), named.get("use_cache")
        if not (self._config.use_cache if use_cache is None else use_cache):
            raise UnsupportedError("use_cache is off")
        if cache is None:
            return DynamicCache(config=self._config)
        if type(cache) is not DynamicCache or cache.offloading:
            raise UnsupportedError(f"the {type(cache).__name__} is not the default cache")
        return cache

    def _rotation(self, positions: Tensor) -> tuple[Tensor, float]:
        """The rotary module is read in each call, because some kinds change with the length."""
        rotary = self._rotary
        if not is_unmodified(rotary):
            raise UnsupportedError("the rotary embedding has hooks or a forward of its own")
        if "dynamic" in rotary.rope_type or rotary.rope_type == "longrope":
            rotary.forward(rotary.inv_freq, positions.amax((0, 1), keepdim=True))
        shape = (self.decoder.geometry.head_dim // 2,)
        return self._matrix(
            "inv_freq", rotary.inv_freq, torch.float32, shape
        ), rotary.attention_scaling

    def _room(self, cache: Any, sequences: int, length: int) -> Room:
        room = self._rooms.get(cache)
        if room is None or not room.suits(cache, self.decoder, sequences, length):
            del room  # so that its buffers are freed as they are copied
            self._rooms.pop(cache, None)
            room = self._rooms[cache] = Room(cache, self.decoder, sequences, length)
        return room
