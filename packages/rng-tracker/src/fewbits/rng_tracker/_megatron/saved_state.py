"""The stored form of a tracker: a version, and one JSON string under a name of this rank's own.

A distributed checkpoint keeps one copy of each name, and loads only the names that the receiving
object already has. Hence the rank in the name, and a single string whatever the streams are.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .generators import CPU
from .layout import describe_layout

VERSION = 1
# When the world has grown, a distributed checkpoint fails before we are asked, and its error
# shows nothing but the missing name. So the name carries the explanation.
_ENTRY = "rank {} (streams load only under the layout that saved them; keys work under any)"
_USE_KEYS = (
    "Streams cannot be resharded. Load each rank's own state under the same layout, or draw with "
    "keys (key, init_model, key_dropout), which give the same numbers under any layout."
)


class Saved(NamedTuple):
    streams: dict[str, Any]
    seeds: set[int]
    defaults: dict[str, Tensor]


def _to_text(name: object, state: object) -> str:
    if not (isinstance(name, str) and isinstance(state, Tensor) and state.dtype == torch.uint8):
        raise ValueError(
            f"state_dict: the value set for {name!r} is not an RNG state with a string for a name."
        )
    return base64.b64encode(bytes(state.tolist())).decode()


def _from_text(text: str, device: torch.device) -> Tensor:
    state = torch.tensor(list(base64.b64decode(text, validate=True)), dtype=torch.uint8, device=CPU)
    torch.Generator(device).set_state(state)  # Raises now, while nothing has changed.
    return state


def encode(saved: Saved, device: torch.device) -> dict[str, Any]:
    layout = describe_layout()
    content = {
        "layout": layout,
        "device": device.type,
        "seeds": sorted(saved.seeds),
        "streams": {name: _to_text(name, state) for name, state in saved.streams.items()},
        "defaults": {name: _to_text(name, state) for name, state in saved.defaults.items()},
    }
    return {"version": VERSION, _ENTRY.format(layout["world"][0]): json.dumps(content)}


def _format_layout(layout: dict[str, list[int]]) -> str:
    axes = [(axis, *place) for axis, place in layout.items() if place[1] > 1 or axis == "world"]
    return ", ".join(f"{axis} rank {rank} of {size}" for axis, rank, size in axes)


def decode(state_dict: Mapping[str, Any], device: torch.device) -> Saved:
    if not isinstance(state_dict, Mapping) or "version" not in state_dict:
        raise ValueError(
            "load_state_dict: this did not come from a tracker's state_dict(). "
            "For the result of get_states(), use set_states()."
        )
    if type(state_dict["version"]) is not int or state_dict["version"] != VERSION:
        raise ValueError(
            f"load_state_dict: the state has version {state_dict['version']!r}, and this release "
            f"reads version {VERSION}. Upgrade fewbits-rng-tracker."
        )
    layout = describe_layout()
    try:
        (text,) = (value for name, value in state_dict.items() if name != "version")
        content = json.loads(text)
        if content["layout"] != layout:
            was, now = _format_layout(content["layout"]), _format_layout(layout)
            problem = f"was saved by [{was}], and this is [{now}]"
        elif content["device"] != device.type:
            problem = f"was saved on '{content['device']}', and this tracker is on '{device.type}'"
        else:
            return Saved(
                {name: _from_text(state, device) for name, state in content["streams"].items()},
                {int(seed) for seed in content["seeds"]},
                {on.type: _from_text(content["defaults"][on.type], on) for on in (CPU, device)},
            )
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"load_state_dict: the state is damaged: {error!r}.") from error
    raise ValueError(f"load_state_dict: the state {problem}. {_USE_KEYS}")
