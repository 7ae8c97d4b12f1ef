"""Named random streams that take turns on a device's default generator."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import _internals
from .._arguments import integer
from . import saved_state
from .generators import (
    CPU,
    GENERATORS,
    Stream,
    default_device,
    drawing_from,
    frozen,
    generator_of,
    is_capturing,
    store,
    with_index,
)

MODEL_PARALLEL = "model-parallel-rng"

TRACKERS: weakref.WeakSet[RNGStatesTracker] = weakref.WeakSet()


class RNGStatesTracker:
    """Megatron's tracker, on ``device``: by default the current accelerator, or else the CPU.

    A device has one default generator, so only one thread at a time may fork or draw on it.
    With ``use_cudagraphable_rng``, each stream is a ``torch.Generator`` that a CUDA graph can
    register. In an inference tracker, ``add``, ``set_states`` and ``fork`` do nothing.
    """

    use_cudagraphable_rng = is_inference_rng_tracker = False  # for pickles that lack them

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        *,
        use_cudagraphable_rng: bool = False,
        is_inference_rng_tracker: bool = False,
    ) -> None:
        self._states: dict[str, Any] = {}
        self._seeds: set[int] = set()
        self._initialized = False
        self._open_forks = 0
        # The backward pass in which the streams were last set, and so may be drawn again.
        self._rewound_in = _internals.backward_pass()
        self.use_cudagraphable_rng = use_cudagraphable_rng
        self.is_inference_rng_tracker = is_inference_rng_tracker
        self._device = None if device is None else torch.device(device)
        kind = "cpu" if self._device is None else self._device.type
        if kind != "cpu" and kind != default_device().type:
            raise ValueError(
                f"RNGStatesTracker: this machine has no generator for '{device}'. "
                "Pass 'cpu', or no device."
            )
        TRACKERS.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_states": self._frozen_states(), "_seeds": set(self._seeds)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _open_forks=0, _rewound_in=_internals.backward_pass())
        self._states = {name: self._kept(each) for name, each in self._states.items()}
        TRACKERS.add(self)  # So that checkpoint() replays copies too.

    @property
    def device(self) -> torch.device:
        # Looked up late, because scripts often make the tracker before they choose their GPU.
        return default_device() if self._device is None else with_index(self._device)

    @property
    def states_(self) -> dict[str, Any]:
        """The tracker's own dict, brought up to date. Change it only outside a fork."""
        for generator in GENERATORS.values():
            if generator.running.states is self._states:
                generator.save_running_state()
        return self._states

    @states_.setter
    def states_(self, states: Mapping[str, Any]) -> None:
        self.set_states(states)

    def is_initialized(self) -> bool:
        return self._initialized

    def reset(self) -> None:
        """Forgets every stream and seed."""
        self._require_no_fork("reset")
        self._states.clear()
        self._seeds.clear()
        self._initialized = False

    def add(self, name: str, seed: int) -> None:
        """Starts a stream. A name or seed that is in use raises ValueError."""
        if self.is_inference_rng_tracker:
            return
        if not isinstance(name, str):
            raise TypeError(f"add: name must be a string, not {name!r}.")
        seed = integer("add", "seed", seed, least=-(2**63))
        if seed >= 2**64:
            raise ValueError(f"add: seed must fit in 64 bits, and {seed} does not.")
        if name in self._states:
            raise ValueError(f"add: the stream {name!r} already exists. Choose another name.")
        device = self.device
        bits = 32 if device == CPU else 64
        for used in self._seeds:
            if (used - seed) % 2**bits == 0:
                alike = "" if used == seed else f" as {used} (the generator reads {bits} bits)"
                raise ValueError(
                    f"add: seed {seed} already exists{alike}, so {name!r} would repeat another "
                    "stream. Choose another seed."
                )
        self._states[name] = self._kept(torch.Generator(device).manual_seed(seed))
        self._seeds.add(seed)
        self._initialized = True

    def get_states(self) -> dict[str, Any]:
        """A new dict of the states as they are now, even inside a fork."""
        return {name: self._kept(state) for name, state in self.states_.items()}

    def _frozen_states(self) -> dict[str, Any]:
        return {name: frozen(state) for name, state in self.states_.items()}

    def _kept(self, state: Any) -> Any:
        """A copy, in the form in which this tracker keeps its streams."""
        if self.use_cudagraphable_rng:
            return torch.Generator(self.device).set_state(frozen(state))
        return frozen(state)

    def _replace_states(self, states: dict[str, Any]) -> None:
        for name in self._states.keys() - states.keys():
            del self._states[name]
        for name, state in states.items():
            store(self._states, name, self._kept(state))

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Replaces the streams. The values are not inspected until they are forked.

        A graph-safe tracker copies them into its own Generators at once.
        """
        if self.is_inference_rng_tracker:
            return
        if not isinstance(states, Mapping):
            raise TypeError(f"set_states: states must be a dict, not {type(states).__name__}.")
        states = {name: self._kept(state) for name, state in states.items()}
        if self._open_forks and (missing := self._states.keys() - states.keys()):
            raise RuntimeError(f"set_states: cannot drop {sorted(missing)} inside a fork.")
        for generator in GENERATORS.values():
            if generator.running.states is self._states:
                generator.set_state(frozen(states[generator.running.name]))
        self._replace_states(states)
        self._initialized = True
        self._rewound_in = _internals.backward_pass()

    @contextlib.contextmanager
    def fork(self, name: str = MODEL_PARALLEL) -> Iterator[None]:
        """Draws on the device come from the stream ``name`` inside the block.

        Forks nest, also within the same stream, and no number is drawn twice.
        """
        if self.is_inference_rng_tracker:
            yield
            return
        if name not in self._states:
            raise ValueError(
                f"fork: the stream {name!r} is not added; there are {list(self._states)}. "
                "Call add() or model_parallel_cuda_manual_seed() first."
            )
        task = _internals.backward_pass()
        if task is not None and task != self._rewound_in and torch.is_grad_enabled():
            raise RuntimeError(
                f"fork: a backward pass is recomputing a block that forks {name!r} without "
                "rewinding it, which would give wrong gradients. Use fewbits.rng_tracker."
                "checkpoint in place of torch's, or fork under torch.no_grad() in a hook."
            )
        device = self.device
        if self.use_cudagraphable_rng and is_capturing(device):
            if self._open_forks:
                raise RuntimeError("fork: begin to capture a CUDA graph outside every fork.")
            with drawing_from(self._states[name], torch.cuda.default_generators[device.index]):
                yield
            return
        generator = generator_of(device)
        outer = generator.running
        try:
            generator.switch(Stream(self._states, name))
        except (TypeError, RuntimeError, AttributeError) as error:
            raise ValueError(
                f"fork: the state set for {name!r} is not an RNG state of '{self.device}': {error}"
            ) from error
        self._open_forks += 1
        try:
            yield
        finally:
            self._open_forks -= 1
            generator.switch(outer)

    def state_dict(self) -> dict[str, Any]:
        """This rank's streams and default generators, for torch.save or a distributed checkpoint.

        Needs no communication.
        """
        device = self.device
        defaults = {each.type: generator_of(each).default_state() for each in (CPU, device)}
        saved = saved_state.Saved(self._frozen_states(), self._seeds, defaults)
        return saved_state.encode(saved, device)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resumes the streams and default generators, under the rank and layout that saved them."""
        self._require_no_fork("load_state_dict")
        device = self.device
        saved = saved_state.decode(state_dict, device)
        for each in CPU, device:
            generator_of(each).set_default_state(saved.defaults[each.type])
        self.set_states(saved.streams)
        self._seeds = saved.seeds

    def _require_no_fork(self, operation: str) -> None:
        if self._open_forks:
            raise RuntimeError(f"{operation}: cannot replace the streams inside a fork of them.")


CudaRNGStatesTracker = RNGStatesTracker
