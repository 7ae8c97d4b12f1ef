"""A chat's messages, and the cache of what the model has read of them."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import torch
import transformers

from .data.windows import context_of

Message = dict[str, str]
# By name, which fast decoding's subclasses keep. transformers' own subclasses hold other state.
_PLAIN_LAYERS = "DynamicLayer", "DynamicSlidingWindowLayer"


class Turn(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int


def _holds_every_token(cache: Any, length: int) -> bool:
    """Only then can it be rewound: a full window and a recurrent state have lost the past."""
    return all(
        type(layer).__name__ in _PLAIN_LAYERS
        and not (layer.is_sliding and length >= layer.sliding_window)
        for layer in cache.layers
    )


def _changes_rotation(config: Any, *lengths: int) -> bool:
    """LongRoPE rotates all keys otherwise once the sequence is past the original context."""
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return False
    return bool(min(lengths) <= rope["original_max_position_embeddings"] < max(lengths))


class Conversation:
    def __init__(self, model: Any, tokenizer: Any, system: str | None, max_tokens: int) -> None:
        self._model, self._tokenizer, self._max_tokens = model, tokenizer, max_tokens
        self._context = context_of(model.config)
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._history: list[Message] = []
        self._forgotten = 0  # the messages at the history's start that the model no longer sees
        # The cache under the name that generate() gives it, and the tokens that it holds.
        self._cache: dict[str, Any] = {}
        self._cached: list[int] = []

    @property
    def messages(self) -> list[Message]:
        return self._system + self._history

    def _encode(self, messages: list[Message]) -> list[int]:
        try:
            return list(
                self._tokenizer.apply_chat_template(
                    self._system + messages, add_generation_prompt=True, return_dict=False
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"The model's chat template failed: {error}") from error

    def _prompt(self, question: Message) -> list[int]:
        """Leaves out the oldest exchanges, if the answer would otherwise have too little room."""
        history, start = [*self._history, question], self._forgotten
        prompt, context = self._encode(history[start:]), self._context
        if context is None or len(prompt) + min(self._max_tokens, context // 4) <= context:
            return prompt
        # Down to half, because the rest must be read again each time that the start moves.
        while len(prompt) > context // 2 and start < len(self._history):
            start += 2
            prompt = self._encode(history[start:])
        if len(prompt) >= context:
            raise ValueError(
                f"The message has {len(prompt)} tokens with its template, but the model's context "
                f"is {context}."
            )
        if start > self._forgotten:
            warnings.warn(
                f"The conversation has outgrown the model's context of {context} tokens, so the "
                f"model no longer sees its first {start} messages.",
                stacklevel=1,
            )
        self._forgotten = start
        return prompt

    def _rewind(self, prompt: list[int]) -> int:
        """Cuts the cache to the tokens that start the prompt, and returns their number.

        A template may render earlier turns anew, and an answer's text may tokenize otherwise.
        """
        cached, pairs = len(self._cached), zip(self._cached, prompt[:-1], strict=False)
        kept = next((i for i, (a, b) in enumerate(pairs) if a != b), min(cached, len(prompt) - 1))
        for cache in self._cache.values():
            if _changes_rotation(self._model.config, cached, len(prompt)):
                kept = 0
            elif kept < cached and _holds_every_token(cache, cached):
                cache.crop(kept - cached)
            elif kept < cached:
                kept = 0
        if not kept:
            self._cache = {}
        self._cached = self._cached[:kept]
        return kept

    def answer(self, text: str, **generation: Any) -> Turn:
        """Adds the message and its answer. A message that is refused changes nothing."""
        question = {"role": "user", "content": text}
        prompt = self._prompt(question)
        kept = self._rewind(prompt)
        # A decoder's output starts with the prompt, and an encoder-decoder's with one start token.
        start = 1 if self._model.config.is_encoder_decoder else len(prompt)
        limit = min(self._max_tokens, self._context - start) if self._context else self._max_tokens
        tokens = torch.tensor([prompt], device=self._model.device)
        cache, self._cache, self._cached = self._cache, {}, []  # in case generate() fails midway
        output = self._model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=limit,
            num_beams=1,
            use_cache=True,
            cache_implementation=None,
            return_dict_in_generate=True,
            **cache,
            **generation,
        )
        sequence = output.sequences[0].tolist()
        self._cache = {k: v for k, v in output.items() if type(v) is transformers.DynamicCache}
        self._cached = sequence[:-1] if self._cache else []  # the last was drawn, but never read
        answer = self._tokenizer.decode(sequence[start:], skip_special_tokens=True)
        self._history += [question, {"role": "assistant", "content": answer}]
        ends = self._model.generation_config.eos_token_id  # none, one or a list
        has_ended = sequence[-1] in (ends if isinstance(ends, list) else [ends])
        if len(sequence) - start == limit and not has_ended:
            cause = "--max-tokens" if limit == self._max_tokens else "the end of the context"
            warnings.warn(f"The answer was cut off after {limit} tokens by {cause}.", stacklevel=1)
        return Turn(len(prompt), kept, len(sequence) - start)
