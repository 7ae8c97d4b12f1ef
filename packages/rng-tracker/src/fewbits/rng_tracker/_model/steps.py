"""``dropout_step``, and how a call that activation checkpointing recomputes finds its step again.

Each call is logged on the checkpointed regions around it. Other kinds of checkpointing, whose
regions cannot be found, still restore the CPU generator's state. So each call also draws a random
number from that generator, its ticket, and the recomputation draws the same one. Threads share the
generator, so tickets work only while one thread runs steps. No mask depends on a ticket's value.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import _internals
from .._arguments import integer
from .regions import enclosing_regions

REMEMBERED_STEPS = 256


@dataclass(eq=False)
class Step:
    number: int
    samples: Tensor
    # The sequence numbers of the autograd nodes made inside the context.
    first_node: int
    end_node: float = math.inf
    thread: threading.Thread = field(default_factory=threading.current_thread)
    began: float = field(default_factory=time.monotonic)
    ended: float = math.inf
    counts: Counter[str] = field(default_factory=Counter)
    calls: dict[tuple[str, int], list[int]] = field(default_factory=dict)


_current: ContextVar[Step | None] = ContextVar("dropout_step", default=None)
_recent: deque[Step] = deque(maxlen=REMEMBERED_STEPS)


def _sample_ids(samples: Tensor | Sequence[int]) -> Tensor:
    values = samples.tolist() if hasattr(samples, "tolist") else samples
    if not isinstance(values, Sequence):
        raise TypeError(f"dropout_step: samples must list an id for each sample, not {samples!r}.")
    ids = [integer("dropout_step", "each id in samples", value, least=0) for value in values]
    if max(ids, default=0) >= 2**63:
        raise ValueError(f"dropout_step: ids must be below 2**63, and {max(ids)} is not.")
    if len(set(ids)) != len(ids):
        raise ValueError(
            f"dropout_step: the id {Counter(ids).most_common(1)[0][0]} is given to several "
            "samples, which would share their masks. Use positions in the global batch."
        )
    device = samples.device if isinstance(samples, Tensor) else "cpu"
    return torch.tensor(ids, dtype=torch.int64, device=device)


@contextlib.contextmanager
def dropout_step(step: int, samples: Tensor | Sequence[int]) -> Iterator[None]:
    """Sets the step, and the global id of each sample in the batch, for keyed dropout modules.

    Enter it once for each microbatch. The backward pass may come after it has ended.
    """
    number = integer("dropout_step", "step", step)
    entered = Step(number, _sample_ids(samples), _internals.next_node_number())
    token = _current.set(entered)
    try:
        yield
    finally:
        _current.reset(token)
        entered.end_node, entered.ended = _internals.next_node_number(), time.monotonic()


def next_call(name: str) -> tuple[Step, int]:
    """The step of this call to a module, and how many calls to it came before in that step."""
    step, recomputing = _current.get(), _internals.backward_pass() is not None
    regions = enclosing_regions()
    call: tuple[Step, int] | None = None
    if regions.recomputed is not None:
        call = regions.recomputed.repeat(regions.recomputation, name)
    if step is None and call is None and not recomputing:
        raise RuntimeError(
            f"The keyed dropout {name!r} was called in training mode outside a step. Run the "
            "forward pass inside `with dropout_step(step, samples)`, or call model.eval()."
        )
    ticket = name, int(torch.randint(2**62, (), device="cpu"))
    if call is None:
        call = _original_call(ticket) if step is None or recomputing else _new_call(step, ticket)
    for log in regions.entered:
        log.calls[name].append(call)
    return call


def _new_call(step: Step, ticket: tuple[str, int]) -> tuple[Step, int]:
    if not step.calls:
        _recent.append(step)
    index = step.counts[ticket[0]]
    step.counts[ticket[0]] += 1
    step.calls.setdefault(ticket, []).append(index)
    return step, index


def _shared_the_generator(step: Step, recent: Sequence[Step]) -> bool:
    others = (other for other in recent if other.thread is not step.thread)
    return any(other.thread.is_alive() or other.ended > step.began for other in others)


def _original_call(ticket: tuple[str, int]) -> tuple[Step, int]:
    recent = tuple(_recent)
    found = [(step, index) for step in recent for index in step.calls.get(ticket, ())]
    if not found:
        raise RuntimeError(
            f"The keyed dropout {ticket[0]!r} cannot find the call that is being recomputed. "
            "Use torch.utils.checkpoint. Or checkpoint in one thread with preserve_rng_state=True, "
            f"and run the backward pass within {REMEMBERED_STEPS} uses of dropout_step."
        )
    if _shared_the_generator(found[-1][0], recent):
        raise RuntimeError(
            f"The keyed dropout {ticket[0]!r} cannot tell which call is being recomputed, because "
            "several threads run steps. Use torch.utils.checkpoint, or only one thread."
        )
    if len(found) > 1:
        # The generator was reseeded, so tickets repeat. The running node tells the steps apart.
        made = _internals.running_node_number()
        found = [call for call in found if call[0].first_node <= made < call[0].end_node]
    if len(found) != 1:
        raise RuntimeError(
            f"The keyed dropout {ticket[0]!r} cannot tell which call is being recomputed, because "
            "several began from the same state of the CPU generator. Do not reseed or rewind it "
            "between them."
        )
    return found[0]
