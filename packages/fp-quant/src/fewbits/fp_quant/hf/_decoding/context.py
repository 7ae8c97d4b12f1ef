"""fast_decoding: routes a model's calls to the calling thread's plans."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from ..._internals import COMPILED_CALL, call_uncompiled, own_children
from .conditions import Router, global_change, is_unmodified, observer
from .native.describe import UnsupportedError, is_causal_lm
from .native.plan import NativePlan
from .plan import Plan, is_decoder

_lock = threading.Lock()
_P = TypeVar("_P")
_NO_MODEL = (
    "there is no Llama, Mistral, Qwen2, Qwen3 or Qwen3-MoE with an output layer on a CPU or GPU"
)


class Served(int):
    """The number of layers that can take a fast path when the block is entered.

    ``reason`` says why the latest call, or before any call the model, could not run as one native
    call. It is None if it could.
    """

    reason: str | None = None


class _Block:
    """One ``with`` statement."""

    def __init__(self, modules: list[nn.Module], exact: bool) -> None:
        self.exact, self.served = exact, Served()
        self.modules = set(map(id, modules))


# Each thread's blocks, from the outermost to the innermost.
_blocks: dict[threading.Thread, list[_Block]] = {}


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
    return type(tokens) is Tensor and tokens.shape[:2] == (1, 1)


class _Router(Router, Generic[_P]):
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        # A thread's plan, once for each block that the thread is in.
        self.plans: dict[threading.Thread, list[_P]] = {}


class _DecoderRouter(_Router[Plan]):
    def __call__(self, /, *args: Any, **named: Any) -> Any:
        decoder = self.module
        if (
            not torch.compiler.is_compiling()
            and (plans := self.plans.get(threading.current_thread()))
            and _is_one_token(args, named)
            and observer() is None
            and is_decoder(decoder)
            and is_unmodified(decoder)
        ):
            stand_in: Any = _StandIn(decoder, plans[0])
            return type(decoder).forward(stand_in, *args, **named)
        return call_uncompiled(decoder, *args, **named)


class _ModelRouter(_Router[NativePlan]):
    def __call__(self, /, *args: Any, **named: Any) -> Any:
        if not torch.compiler.is_compiling():
            thread = threading.current_thread()
            if (plans := self.plans.get(thread)) and (block := self._deciding_block(thread)):
                try:
                    block.served.reason = None
                    return plans[0].run(args, named)
                except UnsupportedError as error:
                    block.served.reason = str(error)
        return call_uncompiled(self.module, *args, **named)

    def _deciding_block(self, thread: threading.Thread) -> _Block | None:
        """The innermost block around the model or its decoder, unless that one is exact."""
        parts = id(self.module), id(own_children(self.module).get("model"))
        for block in reversed(_blocks.get(thread, ())):
            if not block.modules.isdisjoint(parts):
                return None if block.exact else block
        return None


@contextlib.contextmanager
def _routing(
    module: nn.Module, kind: type[_Router[_P]], make: Callable[[nn.Module], _P]
) -> Iterator[_P | None]:
    """Yields the thread's plan for the module, or None if the user has compiled it."""
    thread = threading.current_thread()  # a generator may be closed by another
    with _lock:
        router = vars(module).get(COMPILED_CALL) or kind(module)
        if isinstance(router, kind):
            vars(module)[COMPILED_CALL] = router
            plans = router.plans.setdefault(thread, [])
            plans.append(plans[0] if plans else make(module))
    if not isinstance(router, kind):
        yield None
        return
    try:
        yield plans[0]
    finally:
        with _lock:
            plans.pop()
            if not plans:
                del router.plans[thread]
            if not router.plans and vars(module).get(COMPILED_CALL) is router:
                del vars(module)[COMPILED_CALL]


@contextlib.contextmanager
def _entered(block: _Block) -> Iterator[None]:
    thread = threading.current_thread()
    with _lock:
        _blocks.setdefault(thread, []).append(block)
    try:
        yield
    finally:
        with _lock:
            _blocks[thread].remove(block)
            if not _blocks[thread]:
                del _blocks[thread]


def _serve_natively(model: nn.Module, stack: contextlib.ExitStack) -> int:
    if (plan := stack.enter_context(_routing(model, _ModelRouter, NativePlan))) is None:
        raise UnsupportedError("the model is compiled")
    stack.callback(plan.close)
    if reason := global_change():
        raise UnsupportedError(reason)
    return len(plan.program(retry=True).decoder.geometry.layers)


@contextlib.contextmanager
def fast_decoding(model: nn.Module, *, exact: bool = True) -> Iterator[Served]:
    """Speeds up ``model.generate``, for Llama, Mistral, Qwen2 and Qwen3.

    By default it serves one sequence, and changes no bit of the logits; on a GPU, all of a layer
    but its attention is replayed from CUDA graphs. With ``exact=False``, each token or prompt is
    one native call that keeps its intermediate results in fp32, batches and Qwen3-MoE are served
    too, and on a GPU each token is one CUDA graph. Matmuls follow each weight's ``activations``
    either way.

    Yields the number of layers that can take a fast path, as an int whose ``reason`` says why the
    latest call was not native. Whatever is not served, such as a layer with hooks or adapters, runs
    as usual. The model may be changed, copied or saved inside the block, and a change takes effect
    at the next token. Only the thread that enters is affected; several may enter at once, and
    blocks may be nested.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"fast_decoding: the model must be an nn.Module, not {type(model).__name__}."
        )
    known = [
        m
        for m in model.modules()
        if (is_decoder(m) or is_causal_lm(m)) and any(p.is_cpu or p.is_cuda for p in m.parameters())
    ]
    block = _Block(known, exact)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_entered(block))
        plans = {
            id(m): stack.enter_context(_routing(m, _DecoderRouter, Plan))
            for m in filter(is_decoder, known)
        }
        models = [] if exact else list(filter(is_causal_lm, known))
        count, reason = 0, None if models else "exact is True" if exact else _NO_MODEL
        for each in models:
            try:
                count += _serve_natively(each, stack)
                plans.pop(id(each.model), None)
            except UnsupportedError as error:
                reason = str(error)
        block.served = Served(count + sum(plan.count_served() for plan in plans.values() if plan))
        block.served.reason = reason
        yield block.served
