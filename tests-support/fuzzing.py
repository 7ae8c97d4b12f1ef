"""Runs a reader on damaged input, in a child process with a cap on memory and on CPU time.

FEWBITS_FUZZ=N tries N times as many cases, from a fresh seed.
"""

import faulthandler
import math
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

EXTRA_BYTES = 256 << 20
CPU_SECONDS = 5
_OUT_OF_MEMORY = "MemoryError|can't allocate memory|Cannot allocate memory|bad_alloc"


class Case:
    """A source of random choices, with a record of the damage that they led to."""

    def __init__(self, random, log):
        self.random, self._log = random, log
        log.write_text("")

    def note(self, text):
        with self._log.open("a") as file:
            print(ascii(text)[1:-1][:300], file=file)


def refused(read, message, errors=ValueError):
    """Whether ``read()`` raised. Any error but one of these, with this message, is a fault."""
    try:
        read()
    except errors as error:
        causes = "".join(traceback.format_exception(error))
        if not re.search(message, str(error)) or re.search(_OUT_OF_MEMORY, causes):
            raise
        return True
    return False


def _cap(name, value):
    import resource  # which Windows lacks

    limit = getattr(resource, name)
    resource.setrlimit(limit, (value, resource.getrlimit(limit)[1]))


def _run_cases(check, count, folder, cpu_seconds):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    warnings.simplefilter("ignore")
    stack = (folder / "stack").open("w")
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGXCPU, stack, chain=True)
    in_use = int(re.search(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10
    _cap("RLIMIT_DATA", in_use + EXTRA_BYTES)
    _cap("RLIMIT_CORE", 0)
    times, places, log = os.environ.get("FEWBITS_FUZZ"), set(), folder / "case"

    @settings(
        max_examples=count * int(times or 1),
        derandomize=not times,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def run(random):
        _cap("RLIMIT_CPU", math.ceil(time.process_time()) + cpu_seconds)
        try:
            check(Case(random, log))
        except BaseException as error:  # a panic in Rust is no Exception
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (place := (type(error), frame.filename, frame.lineno)) not in places:
                places.add(place)
                with (folder / "faults").open("a", errors="backslashreplace") as file:
                    trace = traceback.format_exc(-4, chain=False)
                    print(f"{log.read_text()}{trace:.2000}", file=file)

    run()


def fuzz(check, count, cpu_seconds=CPU_SECONDS):
    """Calls ``check(case)`` ``count`` times, and fails with one case for each place that raised."""
    if sys.platform != "linux":
        pytest.skip("The cap on memory is set through Linux's /proc.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in "faults", "case", "stack":
            (folder / part).touch()
        child = multiprocessing.get_context("fork").Process(
            target=_run_cases, args=(check, count, folder, cpu_seconds), daemon=True
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
            child.start()
        child.join()
        report = (folder / "faults").read_text()
        if child.exitcode:
            end = signal.Signals(-child.exitcode).name if child.exitcode < 0 else "an exception"
            report += f"Ended by {end} after:\n{(folder / 'case').read_text()}"
            report += (folder / "stack").read_text()[:2000]
    if report:
        pytest.fail(report, pytrace=False)
