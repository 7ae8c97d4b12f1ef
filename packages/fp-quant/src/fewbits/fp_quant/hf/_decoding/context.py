"""fast_decoding: routes each single-token call of a decoder to the calling thread's plan."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._internals import COMPILED_CALL, call_uncompiled
from .plan import Plan, is_decoder, is_unmodified, is_unobserved

_lock = threading.Lock()


class _StandIn:
    """``self`` for a decoder's own ``forward``: the decoder, but with a plan's layers."""

    __slots__ = ("_parts",)

    def __init__(self, decoder: nn.Module, plan: Plan) -> None:
        object.__setattr__(self, "_parts", (decoder, plan))

    def __getattribute__(self, name: str) -> Any:
        decoder, plan = object.__getattribute__(self, "_parts")
        return plan.layers() if name == "layers" else getattr(decoder, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "_parts")[0], name, value)


def _is_one_token(args: tuple[Any, ...], named: dict[str, Any]) -> bool:
    tokens = args[0] if args else named.get("input_ids")
    if tokens is None:
        tokens = named.get("inputs_embeds")
    return type(tokens) is Tensor and tokens.shape[:2] == (1, 1) and tokens.is_cpu


class _Router:
    """Takes the place of a compiled call on the decoder, until the last thread has left."""

    def __init__(self, decoder: nn.Module) -> None:
        self.decoder = decoder
        # A thread's plan, once for each block that the thread is in.
        self.plans: dict[threading.Thread, list[Plan]] = {}

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        decoder = self.decoder
        if (
            not torch.compiler.is_compiling()
            and (plans := self.plans.get(threading.current_thread()))
            and _is_one_token(args, named)
            and is_unobserved()
            and is_decoder(decoder)
            and is_unmodified(decoder)
        ):
            stand_in: Any = _StandIn(decoder, plans[0])
            return type(decoder).forward(stand_in, *args, **named)
        return call_uncompiled(decoder, *args, **named)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Code that copies ``vars(module)`` itself gets None, which is torch's empty slot."""
        return type(None), ()


@contextlib.contextmanager
def _routing(decoder: nn.Module) -> Iterator[int]:
    thread = threading.current_thread()  # a generator may be closed by another
    with _lock:
        router = vars(decoder).get(COMPILED_CALL) or _Router(decoder)
        if isinstance(router, _Router):  # otherwise the user compiled it
            vars(decoder)[COMPILED_CALL] = router
            plans = router.plans.setdefault(thread, [])
            plans.append(plans[0] if plans else Plan(decoder))
    if not isinstance(router, _Router):
        yield 0
        return
    try:
        yield plans[0].count_served()
    finally:
        with _lock:
            plans.pop()
            if not plans:
                del router.plans[thread]
            if not router.plans and vars(decoder).get(COMPILED_CALL) is router:
                del vars(decoder)[COMPILED_CALL]


@contextlib.contextmanager
def fast_decoding(model: nn.Module, *, exact: bool = True) -> Iterator[int]:
    """Speeds up ``model.generate`` for one sequence on a CPU, without changing a bit of its logits.

    Yields the number of layers that can take the fast path: those of Llama, Mistral, Qwen2 and
    Qwen3 without hooks or adapters. All others run as usual. The model may be changed, copied or
    saved inside the block, and a change takes effect at the next token. Only the thread that enters
    is affected; several may enter at once, and blocks may be nested.

    ``exact=False`` allows intermediate results to be rounded otherwise than in transformers.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"fast_decoding: the model must be an nn.Module, not {type(model).__name__}."
        )
    decoders = [
        m for m in model.modules() if is_decoder(m) and any(p.is_cpu for p in m.parameters())
    ]
    with contextlib.ExitStack() as stack:
        yield sum(stack.enter_context(_routing(decoder)) for decoder in decoders)
