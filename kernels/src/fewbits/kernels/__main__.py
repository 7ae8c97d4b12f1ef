"""``python -m fewbits.kernels`` says which kernels are in use, and why, and can check them."""

import argparse
import os
import sys

import torch

from ._backends.cpu.extension import ISA_VARIABLE, load
from ._backends.cuda import cache, compiler, driver
from ._check.compare import check


def _describe_gpu(device: torch.device) -> str:
    if reason := driver.obstacle(device):
        return f"reference back end, because {reason}"
    major, minor = compiler.version()
    return (
        f"cuda back end, compiled for sm_{driver.gpu_of(device).arch} by NVRTC {major}.{minor}, "
        f"cached in {cache.folder() or 'memory'}"
    )


def describe() -> str:
    library = load()
    lines = [f"torch: {torch.__version__}"]
    if isinstance(library, str):
        lines.append(f"CPU tensors: reference back end, because {library}")
    else:
        why = "the best that this processor has"
        if library.isa != max(library.supported):
            why = f"capped by {ISA_VARIABLE}={os.environ[ISA_VARIABLE]}"
        threads = f"{torch.get_num_threads()}, shared with torch"
        lines += [
            f"CPU tensors: cpu back end, {library.isa.name.lower()} ({why})",
            f"supported: {', '.join(isa.name.lower() for isa in library.supported)}",
            f"threads: {threads if library.threaded else '1, because torch has no OpenMP here'}",
        ]
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        lines.append(f"{device} ({torch.cuda.get_device_name(device)}): {_describe_gpu(device)}")
    if not torch.cuda.device_count():
        lines.append("CUDA tensors: torch sees no GPU")
    return "\n".join(lines)


def main() -> str | None:
    parser = argparse.ArgumentParser(
        "python -m fewbits.kernels", description="Says which kernels are in use, and why."
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="compare every operator and option with the reference, on each instruction set and "
        "GPU; the exit status is 1 if one differs",
    )
    arguments = parser.parse_args()
    try:
        print(describe())
    except ValueError as error:
        return str(error)
    return check() if arguments.check else None


if __name__ == "__main__":
    sys.exit(main())
