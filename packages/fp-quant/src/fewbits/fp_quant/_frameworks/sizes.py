"""What a quantized tensor answers when a framework works out a model's size in memory.

They multiply ``numel()`` by the size of an element. Both must stay true for torch's own code.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._tensor.callers import answers


class _Count(int):
    """A number of elements that, times the size of any element, gives the packed bytes."""

    nbytes: int

    def __mul__(self, element_size: object) -> int:
        return self.nbytes

    __rmul__ = __mul__


@answers(Tensor.numel, ".modeling_utils", "get_memory_footprint")  # transformers and diffusers
@answers(Tensor.numel, "accelerate.utils.modeling", "compute_module_sizes")
@answers(Tensor.numel, "transformers.integrations.accelerate", "compute_module_sizes")
def _count(variables: Any, tensor: Tensor) -> int:
    count = _Count(tensor.shape.numel())
    count.nbytes = tensor.nbytes
    return count


@answers(Tensor.numel, ".model_summary", "model_size")
def _count_for_lightning(variables: Any, tensor: Tensor) -> Any:
    """It sums the counts first, and takes every element to have the trainer's precision."""
    megabytes = getattr(variables["self"], "_precision_megabytes", None)
    return tensor.nbytes / 1e6 / megabytes if megabytes else NotImplemented
