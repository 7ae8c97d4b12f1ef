"""What all converted layers share, and how a module takes such a class and gives it up."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

from torch import nn

from fewbits.kernels._shared.hooked_forward import change_class

from .._scales.dtypes import QTYPES
from .._scales.meta import ScalingMeta
from .._scales.noise import STEP_NAME, NoiseClock, first_step
from . import ops
from .recipes import RECIPES
from .state import LayerState, Sharding

_ATTRIBUTES = "recipe", "_scaling_metas", "_handle", "_sharding", "_monitor", "_last_dtype"


def new_metas(
    operation: str, recipes: set[str], window_size: int, margin: int
) -> dict[str, ScalingMeta]:
    """The metas of a delayed layer. Their arguments are checked whatever the recipes in use."""
    schemes = RECIPES["delayed"]
    roles = {"input": schemes.input, "weight": schemes.weight, "wgrad": schemes.weight}
    metas = {
        role: ScalingMeta(QTYPES[scheme.element], window_size=window_size, margin=margin)
        for role, scheme in (roles | {"ograd": schemes.ograd}).items()
    }
    if margin and "delayed" not in recipes:
        others = ", ".join(map(repr, sorted(recipes))) or "high precision"
        raise ValueError(f"{operation}: margin= is for the delayed recipe, not for {others}.")
    return metas if "delayed" in recipes else {}


def attribute(owner: Any, name: str) -> Any:
    for part in name.split("."):
        owner = getattr(owner, part, None)
    return owner


class ConvertedLayer(LayerState):
    """The base of mixins that precede a layer's own class in the MRO, and replace ``forward``."""

    __fewbits__: ClassVar[dict[str, Any]] = {**LayerState.__fewbits__, "fp8": True}

    _weight_names: ClassVar[tuple[str, ...]] = ("weight",)
    _original_class: type

    @classmethod
    def _mixed_into(cls, plain: type) -> type[ConvertedLayer]:
        namespace = {
            "__module__": cls.__module__,
            "__reduce_ex__": lambda self, _: (blank, (plain, cls), self.__getstate__()),
            "__repr__": nn.Module.__repr__,
            "_original_class": plain,
        }
        return type(f"Float8{plain.__name__}", (cls, plain), namespace)

    @classmethod
    def _weights_of(cls, module: nn.Module) -> dict[str, Any]:
        """Those that the module has. A dotted name leads into a child."""
        found = {name: attribute(module, name) for name in cls._weight_names}
        return {name: weight for name, weight in found.items() if weight is not None}

    def _weights(self) -> dict[str, Any]:
        return self._weights_of(self)

    def _set_up(self, recipe: str, metas: dict[str, ScalingMeta]) -> None:
        self._drop_state()
        if RECIPES[recipe].stochastic:
            self._buffers[STEP_NAME] = first_step()
        self.recipe, self.scaling_metas = recipe, metas
        self._handle, self._sharding = ops.new_handle(self), Sharding()
        for weight in self._weights().values():
            self._sharding.notice(weight)
            if self._scale_buffer_names() and not weight.is_meta:
                self._move_scale_buffers(weight.device)

    def _follow_clock(self, clock: NoiseClock, place: int) -> None:
        self._leave_clock()
        if RECIPES[self.recipe].stochastic:
            clock.buffers[place], self._noise = self._buffers, (clock, place)

    def _leave_clock(self) -> None:
        if noise := vars(self).pop("_noise", None):
            del noise[0].buffers[noise[1]]

    def _drop_state(self) -> None:
        self._leave_clock()
        self._buffers.pop(STEP_NAME, None)
        self.scaling_metas = {}

    def _revert(self) -> None:
        kind: type = type(self)
        self._drop_state()
        for name in _ATTRIBUTES:
            vars(self).pop(name, None)
        change_class(self, unconverted_class(kind))

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name in self._weight_names and "_sharding" in vars(self):
            self._sharding.notice(param)

    def __setattr__(self, name: str, value: Any) -> None:
        # Unless this is overridden, FSDP2 swaps parameters without register_parameter.
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        vars(self).pop("_monitor", None)
        self._handle = ops.new_handle(self)
        for weight in self._weights().values():
            self._sharding.notice(weight)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"recipe={self.recipe!r}"]))


@functools.cache
def converted_class(plain: type, mixin: type[ConvertedLayer]) -> type[ConvertedLayer]:
    return mixin._mixed_into(plain)


def blank(plain: type, mixin: Any) -> ConvertedLayer:
    """What a pickle calls, since it cannot name a class that is made at run time."""
    return object.__new__(converted_class(plain, mixin))


@functools.cache
def unconverted_class(kind: type) -> type:
    """The class without the mixin, even if FSDP2 or a parametrization has since subclassed it."""
    if not issubclass(kind, ConvertedLayer):
        return kind
    if "_original_class" in vars(kind):
        return kind._original_class
    namespace = {k: v for k, v in vars(kind).items() if not k.startswith(("_abc", "__abstract"))}
    name = kind.__name__.replace("Float8", "")
    return type(name, tuple(map(unconverted_class, kind.__bases__)), namespace)
