"""Finds NVIDIA's headers and tools, and lists the kernels."""

import importlib.util
from pathlib import Path

from fewbits.kernels._cuda import launch

KERNELS = [value for value in vars(launch).values() if isinstance(value, launch.Kernel)]


def toolkit_file(name):
    """From NVIDIA's wheels, or None."""
    spec = importlib.util.find_spec("nvidia")
    roots = map(Path, spec.submodule_search_locations if spec else ())
    return next((path for root in roots for path in root.glob(f"cu*/{name}")), None)
