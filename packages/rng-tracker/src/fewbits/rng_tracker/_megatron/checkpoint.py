"""Activation checkpointing that replays every tracker's streams."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint

from .. import _internals
from .distributed_activation import DistributedActivation
from .generators import CPU, GENERATORS, generator_of
from .tracker import TRACKERS

Result = TypeVar("Result")

_inside_checkpoint = ContextVar("inside_checkpoint", default=False)


class _Snapshot:
    """Every stream's state, and which of them each generator is running."""

    def __init__(self) -> None:
        self.trackers = [
            (tracker, tracker._frozen_states(), set(tracker._seeds), tracker._rewound_in)
            for tracker in TRACKERS
        ]
        for device in {CPU, *(tracker.device for tracker in TRACKERS)}:
            generator_of(device)
        self.generators = [
            (generator, generator.running, generator.get_state(), dict(generator.default.states))
            for generator in GENERATORS.values()
        ]

    def restore(self, *, for_replay: bool) -> None:
        for tracker, states, seeds, rewound_in in self.trackers:
            tracker._replace_states(states)
            tracker._seeds = set(seeds)
            tracker._rewound_in = _internals.backward_pass() if for_replay else rewound_in
        for generator, running, state, saved in self.generators:
            generator.running = running
            generator.set_state(state)
            generator.default.states.update(saved)


class _Replayed:
    """A function whose later calls draw the numbers of its first, and disturb no stream."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.start: _Snapshot | None = None

    def __call__(self, *args: Any) -> Any:
        now, start = _Snapshot(), self.start
        if start is None:
            self.start = now
        else:
            start.restore(for_replay=True)
        token = _inside_checkpoint.set(True)
        try:
            return self.function(*args)
        finally:
            _inside_checkpoint.reset(token)
            if start is not None:
                now.restore(for_replay=False)


def checkpoint(
    function: Callable[..., Result], distribute_saved_activations: bool | None, *args: Any
) -> Result:
    """Calls ``function(*args)``, and again in the backward pass with every stream rewound.

    With ``distribute_saved_activations``, ``args[0]`` is left holding this rank's flat slice of
    itself, on the tracker's device, until the backward pass gathers it. It must be equal across
    the tensor-parallel group, and not a view. Inside another ``checkpoint``, the flag has no
    effect.
    """
    if torch.compiler.is_compiling():
        # A traced recomputation would not rewind the streams.
        eager: Callable[..., Result] = torch.compiler.disable(checkpoint)
        return eager(function, distribute_saved_activations, *args)
    if not isinstance(distribute_saved_activations, int | None):
        raise TypeError(
            "checkpoint: the second argument is distribute_saved_activations (True, False or "
            f"None), not a {type(distribute_saved_activations).__name__}. The inputs follow it."
        )
    replayed = _Replayed(function)
    if not distribute_saved_activations or _inside_checkpoint.get():
        return _recomputed(replayed, *args)  # type: ignore[no-any-return]

    first = args[0] if args else None
    activation = DistributedActivation(first)
    # torch must not see the activation, or it would keep it whole.
    places = [index for index, arg in enumerate(args) if arg is first]

    def run(anchor: torch.Tensor, *others: Any) -> Any:
        whole = activation.whole()
        return replayed(*(whole if index in places else arg for index, arg in enumerate(others)))

    others = (None if arg is first else arg for arg in args)
    # torch finds the device whose autocast it must restore among the arguments.
    result: Result = _recomputed(run, torch.empty(0, device=activation.device), *others)
    activation.distribute(result)
    return result


def _recomputed(function: Callable[..., Any], *args: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)
