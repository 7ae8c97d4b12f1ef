"""Times the host's share of a matmul's launch, with a mock driver that returns at once.

It needs the test-cuda extra and g++, and no GPU. A real driver adds its own time, and a GPU's
tensors take longer to allocate than these on the CPU.
"""

from __future__ import annotations

import ctypes
import sys
import tempfile
import time
import timeit
from pathlib import Path

import torch

from fewbits.kernels import Scheme, packed_linear, quantize_blocks
from fewbits.kernels._backends import cuda, dispatch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import mock_driver

CALLS, ROUNDS = 100, 100


def main() -> None:
    packed, _ = quantize_blocks(torch.randn(256, 4096), Scheme.parse("nvfp4"))
    x = torch.randn(1, 1, 4096, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        mock_driver.load(mock_driver.build(Path(folder)))("printed_arguments").value = 0
    bound, dispatch.cpu = mock_driver.bound_as_on_a_gpu(packed), cuda
    launch, address = cuda.prepare_linear(packed, 1, x.dtype, None), x.data_ptr()
    ctypes.CDLL(None).fflush(None)  # what the mock has printed
    print("| Call | Microseconds |\n| --- | --- |")
    for name, call in {
        "A prepared launch": lambda: launch(address, 0, address),
        "`BoundLinear`, with its checks and its output": lambda: bound(x),
        "`packed_linear`": lambda: packed_linear(x, packed),
    }.items():
        seconds = min(timeit.repeat(call, timer=time.process_time, number=CALLS, repeat=ROUNDS))
        print(f"| {name} | {seconds / CALLS * 1e6:.1f} |")


if __name__ == "__main__":
    main()
