"""Runs the GPU tests, the benchmark and compute-sanitizer from a checkout, and writes a report.

It needs torch and pytest, and no network, build or install. Tests that import a library that is
absent are skipped, and counted.
"""

from __future__ import annotations

import argparse
import collections
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {path.name: path for path in [ROOT / "kernels", *sorted(ROOT.glob("packages/*/"))]}
SUITES = {name: path / "tests" for name, path in PACKAGES.items()}
SUITES["integration"] = ROOT / "tests-integration"
SANITIZERS = "memcheck", "racecheck", "synccheck"
HEADER = "| Card | GPUs | Driver | Python | torch | Step | Result |\n" + "| --- " * 7 + "|\n"
NO_TESTS = 5  # pytest's status for an empty share


class Check:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, "cpu" if options.rehearse else "cuda"
        self.deadline = time.monotonic() + options.minutes * 60
        self.rows: list[str] = []
        self.failed = False
        paths = [ROOT / "scripts"]
        if not options.installed:
            paths += [package / "src" for package in PACKAGES.values()]
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        if not options.installed:
            self.environment["HF_HUB_OFFLINE"] = "1"
        self.environment.pop("CI", None)  # there, a missing C++ extension is a failure

    def run(self, log: str, command: Sequence[object], **variables: str) -> int | None:
        """The exit status, or None if time ran out."""
        with (self.options.out / log).open("w") as file:
            try:
                return subprocess.run(
                    [str(word) for word in command],
                    stdout=file,
                    stderr=subprocess.STDOUT,
                    cwd=self.options.out,
                    env=self.environment | variables,
                    timeout=max(self.deadline - time.monotonic(), 0),
                ).returncode
            except subprocess.TimeoutExpired:
                return None

    def pytest(self, *arguments: object) -> list[object]:
        plugins = "-p", "device_tests", "-p", "no:cacheprovider"
        return [sys.executable, "-m", "pytest", *plugins, "--device-type", self.device, *arguments]

    def record(self, gpus: int, step: str, ok: bool, result: str) -> None:
        card = "CPU rehearsal" if self.options.rehearse else torch.cuda.get_device_name()
        versions = driver_version(), platform.python_version(), torch.__version__
        cells = card, str(gpus), *versions, step, result if ok else f"**failed**: {result}"
        self.rows.append(f"| {' | '.join(cells)} |\n")
        self.failed |= not ok
        print(self.rows[-1], end="", flush=True)
        (self.options.out / "results.md").write_text(HEADER + "".join(self.rows))

    def absent_dependency(self, suite: str) -> str | None:
        if suite not in PACKAGES:
            return None
        self.run("import.log", [sys.executable, "-c", f"import fewbits.{suite.replace('-', '_')}"])
        log = (self.options.out / "import.log").read_text()
        found = re.search(r"ModuleNotFoundError: No module named '(?!fewbits)(\w+)", log)
        return found[1] if found else None

    def test(self, suite: str, gpus: int) -> None:
        if absent := self.absent_dependency(suite):
            return self.record(gpus, suite, not self.options.installed, f"skipped: needs {absent}")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[:gpus])}
        # Compiling kernels is most of the time, and processes share what they compile.
        shards = self.options.jobs if suite == "kernels" else 1
        if shards > 1:
            variables["OMP_NUM_THREADS"] = "2"

        def run_shard(index: int) -> int | None:
            name = f"{suite}-{gpus}-{index}"
            report = self.options.out / f"{name}.xml"
            report.unlink(missing_ok=True)
            command = self.pytest(SUITES[suite], f"--shard={index}/{shards}", "--junitxml", report)
            return self.run(f"{name}.log", command, **variables)

        with ThreadPoolExecutor(shards) as pool:
            statuses = set(pool.map(run_shard, range(shards)))
        outcomes = {}
        for index in range(shards):
            if (report := self.options.out / f"{suite}-{gpus}-{index}.xml").exists():
                for case in ElementTree.parse(report).iter("testcase"):
                    tags = {child.tag for child in case} & {"failure", "error", "skipped"}
                    outcomes[case.get("classname"), case.get("name")] = min(tags, default="passed")
        counts = collections.Counter(outcomes.values())
        result = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
        # The kernels' tests can always run. The others may all need some other library.
        ran = counts["passed"] > 0 or (suite != "kernels" and counts["skipped"] > 0)
        ok = statuses <= {0, NO_TESTS} and ran
        self.record(gpus, suite, ok, "out of time" if None in statuses else result or "no tests")

    def step(self, name: str, command: Sequence[object], **variables: str) -> None:
        status = self.run(log := f"{name}.log", command, **variables)
        result = "out of time" if status is None else f"see {log}"
        self.record(int(not self.options.rehearse), name, status == 0, result)

    def benchmark(self) -> None:
        small = ["--device=cpu", "--side=256"] if self.options.rehearse else []
        self.step("benchmark", [sys.executable, ROOT / "kernels" / "benchmarks" / "gpu.py", *small])
        print((self.options.out / "benchmark.log").read_text())
        script = PACKAGES["scaling-meta"] / "benchmarks" / "run.py"
        small = ["--rehearse", "--width=64", "--no-torchao"]
        self.step(
            "training",
            [sys.executable, script, *(small if self.options.rehearse else ["--device=cuda"])],
        )
        print((self.options.out / "training.log").read_text())

    def sanitize(self) -> None:
        tests = self.pytest(SUITES["kernels"] / "test_devices.py", "-k", "every_kernel")
        if self.options.rehearse:
            return self.step("tests-for-the-sanitizer", tests)
        if not (program := shutil.which("compute-sanitizer")):
            return self.record(1, "compute-sanitizer", False, "it is not on the PATH")
        for tool in SANITIZERS:
            # cuda.bindings asks the driver for functions that it may lack, which is no fault.
            options = f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"
            self.step(tool, [program, *options, *tests], PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def driver_version() -> str:
    if not shutil.which("nvidia-smi"):
        return "none"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=lambda p: Path(p).resolve(), default=ROOT / "build" / "gpu")
    parser.add_argument("--suites", nargs="+", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("--gpus", nargs="+", default=["1"], help="how many to use: numbers, or all")
    parser.add_argument("--jobs", type=int, default=min(max((os.cpu_count() or 2) // 2, 1), 8))
    parser.add_argument("--minutes", type=float, default=9.5, help="after which steps fail")
    parser.add_argument(
        "--installed",
        action="store_true",
        help="test the installed packages, and use the model hub",
    )
    parser.add_argument("--rehearse", action="store_true", help="run the same steps on the CPU")
    options = parser.parse_args()
    present = torch.cuda.device_count()
    if not (present or options.rehearse):
        parser.error(
            f"torch {torch.__version__} sees no GPU. --rehearse runs the steps on the CPU."
        )
    allowed = {"all": present} | {str(count): count for count in range(1, present + 1)}
    if not options.rehearse and (unknown := set(options.gpus) - set(allowed)):
        parser.error(f"--gpus takes {', '.join(allowed)} here, not {', '.join(sorted(unknown))}.")
    options.out.mkdir(parents=True, exist_ok=True)
    check = Check(options)
    print(HEADER, end="")
    for gpus in [0] if options.rehearse else sorted({allowed[count] for count in options.gpus}):
        for suite in options.suites:
            check.test(suite, gpus)
    check.benchmark()
    check.sanitize()
    sys.exit(f"Some steps failed. Their logs are in {options.out}." if check.failed else 0)


if __name__ == "__main__":
    main()
