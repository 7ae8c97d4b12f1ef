"""A module whose metas are in its state dict, and keep their precision when it is cast."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fewbits.kernels._shared.protocol import is_dtensor, local_part

from .compute import is_usable
from .meta import ScalingMeta, initial_values
from .noise import STEP_NAME, first_step, step_in

FORMAT_VERSION = 1
_VERSION_NAME = "scaling_version"


class ScalingModule(nn.Module):
    """The meta under ``key`` is stored in the buffers ``scaling_<key>_scale`` and so on.

    A state dict without any of them loads strictly. If it holds the module's parameters, the
    history, which belonged to other weights, is forgotten.
    """

    @property
    def scaling_metas(self) -> dict[str, ScalingMeta]:
        metas: dict[str, ScalingMeta] = vars(self).setdefault("_scaling_metas", {})
        return metas

    @scaling_metas.setter
    def scaling_metas(self, metas: Mapping[str, ScalingMeta] | None) -> None:
        metas = dict(metas or {})
        for key, meta in metas.items():
            if not (isinstance(key, str) and key.isidentifier() and isinstance(meta, ScalingMeta)):
                raise TypeError(
                    f"scaling_metas maps identifiers to ScalingMeta, not {key!r} to {meta!r}."
                )
        for meta in self._own_metas():
            meta._move_storage({}, "")
        vars(self)["_scaling_metas"] = metas
        self._buffers.pop(_VERSION_NAME, None)
        self._store_metas_in_buffers()

    def _own_metas(self) -> list[ScalingMeta]:
        """A meta that modules share is stored by the first of them."""
        return [m for m in dict.fromkeys(self.scaling_metas.values()) if m._home is self._buffers]

    def _store_metas_in_buffers(self) -> None:
        for key, meta in self.scaling_metas.items():
            if not meta._prefix:
                meta._move_storage(self._buffers, f"scaling_{key}_")
        # Reading each meta takes its tensors out of any DTensor.
        tensors = [tensor for meta in self._own_metas() for tensor in meta._tensors()]
        tensors += [step_in(self._buffers)] if STEP_NAME in self._buffers else []
        version = self._buffers.get(_VERSION_NAME)
        if tensors and (version is None or is_dtensor(version)):
            device = "cpu" if tensors[0].is_meta else tensors[0].device
            self._buffers[_VERSION_NAME] = _version_on(device)

    def _scale_buffer_names(self) -> list[str]:
        names = [name for meta in self._own_metas() for name in meta._names()]
        names += [STEP_NAME] if STEP_NAME in self._buffers else []
        return [*names, _VERSION_NAME] if names else []

    __fewbits__: ClassVar[dict[str, Any]] = {"uncast_buffers": _scale_buffer_names}

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        self._store_metas_in_buffers()
        held: dict[str, Any] = {name: self._buffers[name] for name in self._scale_buffer_names()}
        self._buffers.update(dict.fromkeys(held))
        try:
            super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            self._buffers.update(held)
        if held:
            self._move_scale_buffers(fn(next(iter(held.values())).new_empty(0)).device)
        return self

    def _move_scale_buffers(self, device: torch.device) -> None:
        for meta in self._own_metas():
            tensors = meta._tensors()
            if meta.scale.is_meta and device.type != "meta":
                tensors = initial_values(meta.window_size)
            self._buffers.update(zip(meta._names(), (t.to(device) for t in tensors), strict=True))
        if (step := self._buffers.get(STEP_NAME)) is not None:
            self._buffers[STEP_NAME] = first_step(device) if step.is_meta else step.to(device)
        self._buffers[_VERSION_NAME] = _version_on(device)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._store_metas_in_buffers()
        for meta in self._own_metas():
            # A loader may write into the state dict's tensors. The table is not synced, because
            # the buffers of an offloaded layer hold no values.
            if meta._table is not None:
                meta._table.invalidate_history_cache()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in [] if keep_vars else self._scale_buffer_names():
            tensor = destination[prefix + name]
            if type(tensor) is Tensor and (tensor.is_cpu or tensor.is_cuda):
                # The same memory in a storage of its own: safetensors refuses partial views.
                with torch.cuda.device_of(tensor):
                    destination[prefix + name] = torch.from_dlpack(tensor)  # type: ignore[attr-defined]

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *rest: Any
    ) -> None:
        self._store_metas_in_buffers()
        names = self._scale_buffer_names()
        given = {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
        if problem := self._problem_with(given):
            return rest[1].append(f"The scale state of {prefix[:-1] or 'the module'!r} {problem}")  # type: ignore[no-any-return]
        held: dict[str, Any] = {name: self._buffers[name] for name in names}
        earlier = len(missing)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)
        for name, tensor in held.items():
            if (loaded := self._buffers[name]) is not tensor and loaded is not None:  # assign=True
                empty = torch.empty_like(tensor, device=loaded.device) if tensor.is_meta else tensor
                self._buffers[name] = empty.copy_(loaded)
        for meta in self._own_metas() if given else ():
            meta._notify_write(forget_observations=True)
        if starts_again := any(tensor.element_size() < 4 for tensor in given.values()):
            warnings.warn(
                "The checkpoint's scales were cast to 16 bits, so their history starts again.",
                stacklevel=1,
            )
        elif names and not given:
            absent = {prefix + name for name in names}
            missing[earlier:] = [key for key in missing[earlier:] if key not in absent]
            starts_again = any(prefix + name in state_dict for name in self._parameters)
        for meta in self._own_metas() if starts_again else ():
            meta.reset()
        if starts_again and (step := self._buffers.get(STEP_NAME)) is not None:
            self._buffers[STEP_NAME] = first_step("cpu" if step.is_meta else step.device)

    def _problem_with(self, given: dict[str, Tensor]) -> str | None:
        for name, tensor in given.items():
            is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
            if not is_dense or tensor.is_complex():
                return f"is damaged: {name} is not a dense tensor of real values."
            if tensor.is_meta and not local_part(self._buffers[name]).is_meta:
                return f"has no values: {name} is on the meta device."
            if tensor.ndim != name.endswith("_amax"):
                return f"is damaged: {name} has shape {tuple(tensor.shape)}."
        version: Any = given.get(_VERSION_NAME)
        if version is not None and not version.is_meta and version.tolist() != FORMAT_VERSION:
            return (
                f"is in format {version.tolist()}, and this release reads format {FORMAT_VERSION}. "
                "Upgrade fewbits-scaling-meta."
            )
        for meta in self._own_metas():
            history = given.get(meta._prefix + "amax")
            if history is not None and history.shape != meta.amax.shape:
                return (
                    f"has a window of {history.numel()}, not {meta.window_size}. Convert the model "
                    f"with window_size={history.numel()}."
                )
        if all(tensor.element_size() >= 4 for tensor in given.values()):  # or it starts again
            for name, tensor in given.items():
                values = local_part(tensor)
                may_be_zero = not name.endswith(("_scale", "_scale_inv"))
                if not (tensor.is_meta or (is_usable(values) | (values == 0) & may_be_zero).all()):
                    return f"is damaged: {name} holds {values.tolist()!r:.80}."
        return None


def _version_on(device: torch.device | str) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((), FORMAT_VERSION, dtype=torch.int32, device=device)
