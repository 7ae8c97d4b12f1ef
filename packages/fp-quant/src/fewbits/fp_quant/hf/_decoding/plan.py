"""One thread's plan for one model: which layers take a fast step, checked for each token."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from itertools import starmap
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fewbits.kernels._decoder import may_capture

from ..._internals import COMPILED_CALL, own_children
from ..._tensor.quantized import QuantizedTensor
from .._internals import ATTENTION
from .conditions import global_change, is_unmodified, observer
from .graph_step import GraphInputs, GraphStep
from .snapshot import Snapshot, configs_of
from .step import Form, Step, Workspace, form_of

_FAMILIES = "llama", "mistral", "qwen2", "qwen3"
_MODULES = {f"transformers.models.{name}.modeling_{name}" for name in _FAMILIES}
_PARTS = {*_MODULES, "transformers.activations", "torch.nn.modules.activation"}
# What a model hands to its layers beside the cache. Anything else could change the result.
_ARGUMENTS = {"attention_mask", "position_embeddings", "position_ids", "use_cache"}


def is_decoder(module: nn.Module) -> bool:
    """Whether this is the part of a known model that loops over the layers."""
    layers = own_children(module).get("layers")
    return type(module).__module__ in _MODULES and type(layers) is nn.ModuleList


def _is_stock(module: nn.Module) -> bool:
    return (
        (type(module) is nn.Linear or type(module).__module__ in _PARTS)
        and is_unmodified(module)
        and not (module.training or getattr(module, COMPILED_CALL))
    )


def _is_supported(layer: Any) -> bool:
    return (
        type(layer).__name__.endswith("DecoderLayer")
        and all(map(_is_stock, layer.modules()))
        and all(vars(config).get(ATTENTION) == "sdpa" for config in configs_of(layer))
        and all(
            type(p) in (nn.Parameter, QuantizedTensor)
            and (p.is_cpu or p.is_cuda)
            and p.layout is torch.strided
            for p in layer.parameters()
        )
    )


def _matches_forward(layer: Any, step: Step | GraphStep, cache_name: str) -> bool:
    """Runs both paths on random data, in case a release of transformers changes the layer."""
    generator, form = torch.Generator().manual_seed(0), step.space.form

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(form.device, form.dtype)

    past = random(1, form.keys // form.head_dim, 3, form.head_dim)
    cache = SimpleNamespace(update=lambda k, v, *_, **__: [torch.cat([past, t], 2) for t in (k, v)])
    x = random(1, 1, form.hidden)
    angles = random(1, 1, form.head_dim), random(1, 1, form.head_dim)
    expected = layer.forward(x, position_embeddings=angles, **{cache_name: cache})
    return step.space.accept(x, angles) and torch.equal(step.run(x, None, cache), expected)


class _PlannedLayer:
    """A layer's fast step, or None, and a snapshot of the layer that says when to plan again."""

    def __init__(self, layer: Any, workspace: Callable[[Form], Workspace | GraphInputs]) -> None:
        # The snapshot comes first, so that a change in the meantime is noticed.
        self.layer, self.snapshot = layer, Snapshot(layer)
        self.step: Step | GraphStep | None = None
        has_cache = "cache" in inspect.signature(layer.forward).parameters
        self._cache_name = "cache" if has_cache else "past_key_values"  # in older releases
        self._names = {*_ARGUMENTS, self._cache_name}
        try:
            form = form_of(layer)
            is_uniform = all((p.dtype, p.device) == form[:2] for p in layer.parameters())
            if is_uniform and (form.device.type == "cpu" or may_capture(form.device)):
                with torch.autocast(form.device.type, enabled=False):
                    space = workspace(form)
                    step = (
                        Step(layer, space)
                        if isinstance(space, Workspace)
                        else GraphStep(layer, space)
                    )
                    self.step = step if _matches_forward(layer, step, self._cache_name) else None
        except (AttributeError, RuntimeError, TypeError, ValueError):
            pass  # its parts do not fit together, or its graphs do not fit in memory

    def run(self, x: Tensor, *others: Any, **named: Any) -> Any:
        step = self.step
        if (
            step is not None
            and not others
            # generate(tokenizer=...), as the server calls it, hands that on to every layer.
            and named.keys() - {"tokenizer"} == self._names
            and type(cache := named[self._cache_name]) is transformers.DynamicCache
            and step.space.accept(x, named["position_embeddings"])
        ):
            return step.run(x, named["attention_mask"], cache)
        return self.layer(x, *others, **named)


class Plan:
    """Owns the steps' buffers, and keeps alive every part of the model that they read."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder
        self._planned: dict[int, _PlannedLayer] = {}
        self._all_layers: tuple[list[nn.Module], Snapshot] | None = None
        self._workspaces: dict[Form, Workspace | GraphInputs] = {}

    def count_served(self) -> int:
        if global_change() or not is_unmodified(self._decoder):
            return 0
        layers = list(self._decoder.layers)
        if self._serves_all(layers):
            return len(layers)
        return sum(planned is not None for planned in starmap(self._current, enumerate(layers)))

    def layers(self) -> list[Callable[..., Any]]:
        """What to call in each layer's place, for one token.

        If every layer has a step, the whole model is checked once, here. Otherwise a layer's hooks
        may change the next layer, so each is checked when its turn comes.
        """
        layers = list(self._decoder.layers)
        if self._may_start() and self._serves_all(layers):
            return [self._planned[index].run for index in range(len(layers))]
        return [partial(self._check_and_call, *entry) for entry in enumerate(layers)]

    def _serves_all(self, layers: list[nn.Module]) -> bool:
        if (
            self._all_layers is not None
            and layers == self._all_layers[0]
            and self._all_layers[1].is_current()
        ):
            return True
        self._all_layers = None
        if not layers or not all(starmap(self._current, enumerate(layers))):
            return False
        snapshot = Snapshot(*layers)
        if all(starmap(self._current, enumerate(layers))):  # nothing changed in the meantime
            self._all_layers = layers, snapshot
        return self._all_layers is not None

    def _check_and_call(self, index: int, layer: Any, /, *args: Any, **named: Any) -> Any:
        planned = self._current(index, layer) if self._may_start() else None
        return (planned.run if planned else layer)(*args, **named)

    def _may_start(self) -> bool:
        for space in self._workspaces.values():
            space.angles = None  # the same tensors may hold other values by now
        return observer() is None

    def _current(self, index: int, layer: Any) -> _PlannedLayer | None:
        planned = self._planned.get(index)
        if planned is None or planned.layer is not layer or not planned.snapshot.is_current():
            self._planned.pop(index, None)
            self._all_layers = None  # or undoing the change would revive it
            if not _is_supported(layer):
                return None
            with torch.inference_mode(False), torch.no_grad():
                planned = self._planned[index] = _PlannedLayer(layer, self._workspace)
        return None if planned.step is None else planned

    def _workspace(self, form: Form) -> Workspace | GraphInputs:
        if form not in self._workspaces:
            self._workspaces[form] = (GraphInputs if may_capture(form.device) else Workspace)(form)
        return self._workspaces[form]
