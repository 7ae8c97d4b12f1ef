import contextlib

import torch
from eager_comparison import differences_from_eager
from torch import nn

from fewbits.meta_init import init_meta_context


class Built(nn.Module):
    """A module whose constructor is the given function."""

    def __init__(self, constructor):
        super().__init__()
        constructor(self)


def deferred(build, *args, **kwargs):
    torch.manual_seed(0)
    with init_meta_context():
        return build(*args, **kwargs)


def eager(build, *args, **kwargs):
    torch.manual_seed(0)
    return build(*args, **kwargs)


def assert_builds_as_eager(constructor):
    found = differences_from_eager(lambda: Built(constructor))
    assert not found, found


def mlp(depth=3, width=20):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))


@contextlib.contextmanager
def elements_drawn():
    """Lists the sizes of the uniform and normal draws that kernels really make."""
    sizes = []
    with torch.profiler.profile(record_shapes=True) as profile:
        yield sizes
    for event in profile.events():
        was_recorded = any("Python" in child.name for child in event.cpu_children)
        if event.name in ("aten::uniform_", "aten::normal_") and not was_recorded:
            sizes.append(torch.Size(event.input_shapes[0]).numel())
