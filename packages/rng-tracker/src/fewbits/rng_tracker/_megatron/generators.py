"""Each device's default generator, and the stream that it is running."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

CPU = torch.device("cpu")


@cache
def _accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


def default_device() -> torch.device:
    accelerator = _accelerator()
    return CPU if accelerator is None else with_index(accelerator)


def with_index(device: torch.device) -> torch.device:
    if device == CPU or device.type == "cpu":  # Reading the type is the slower test.
        return CPU
    if device.index is None:
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def convert_cuda_rng_state(
    state: Tensor | torch.Generator, to_graphable: bool = False
) -> Tensor | torch.Generator:
    """A state as a Generator, which a CUDA graph can register, or else as a tensor of bytes.

    A new Generator is on the current accelerator, or on the CPU where there is none.
    """
    if not isinstance(state, Tensor | torch.Generator):
        raise ValueError(
            "convert_cuda_rng_state: state must be a tensor or a torch.Generator, "
            f"not {type(state).__name__}."
        )
    if to_graphable and not isinstance(state, torch.Generator):
        return torch.Generator(default_device()).set_state(state)
    return state if to_graphable else frozen(state)


def frozen(state: Any) -> Any:
    """What later draws do not change."""
    # Here and in store, isinstance would slow every fork: Generator has a metaclass in Python.
    return state.get_state() if type(state) is torch.Generator else state


def store(states: dict[str, Any], name: str, state: Any) -> None:
    """A Generator stays the same object, since a CUDA graph may have registered it."""
    if type(states.get(name)) is torch.Generator:
        states[name].set_state(frozen(state))
    else:
        states[name] = state


def is_capturing(device: torch.device) -> bool:
    return device != CPU and device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def drawing_from(stream: torch.Generator, default: torch.Generator) -> Iterator[None]:
    """During a graph's capture no state can be copied, but a generator can point to another's."""
    outer = default.graphsafe_get_state()
    default.graphsafe_set_state(stream)
    try:
        yield
    finally:
        default.graphsafe_set_state(outer)


class Stream(NamedTuple):
    """Where a stream's state is kept while the generator runs another."""

    states: dict[str, Any]
    name: str


class DeviceGenerator:
    """All trackers of a device share one, so that their forks can nest in any order."""

    def __init__(self, device: torch.device) -> None:
        self.get_state: Callable[[], Tensor] = torch.default_generator.get_state
        self.set_state: Callable[[Tensor], object] = torch.default_generator.set_state
        if device.type != "cpu":
            module = torch.get_device_module(device)
            self.get_state = partial(module.get_rng_state, device)
            self.set_state = partial(module.set_rng_state, device=device)
        self.default = Stream({}, "default")
        self.running = self.default

    def save_running_state(self) -> None:
        """Copies the generator's state into the stream that it is running."""
        store(*self.running, self.get_state())

    def switch(self, stream: Stream) -> None:
        self.save_running_state()
        self.set_state(frozen(stream.states[stream.name]))
        self.running = stream

    def default_state(self) -> Tensor:
        self.save_running_state()
        state: Tensor = self.default.states[self.default.name]
        return state

    def set_default_state(self, state: Tensor) -> None:
        self.default.states[self.default.name] = state
        if self.running is self.default:
            self.set_state(state)


GENERATORS: dict[torch.device, DeviceGenerator] = {}


def generator_of(device: torch.device) -> DeviceGenerator:
    if device not in GENERATORS:
        GENERATORS.setdefault(device, DeviceGenerator(device))  # Another thread may be first.
    return GENERATORS[device]
