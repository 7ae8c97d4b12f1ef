"""Runs the GPU tests, the benchmarks and compute-sanitizer from a checkout, and writes a report.

It needs torch and pytest, and no network, build or install. Tests that import a library that is
absent are skipped, and counted. It writes results.md, report.md and at most six logs.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {path.name: path for path in [ROOT / "kernels", *sorted(ROOT.glob("packages/*/"))]}
SUITES = {name: path / "tests" for name, path in PACKAGES.items()}
SUITES["integration"] = ROOT / "tests-integration"
# Each step's log. A machine that is rented by the minute may hand back only eight files.
LOGS = {"quick": "quick.log", "benchmark": "benchmark.log", "sanitizer": "sanitizer.log"}
LOGS |= dict.fromkeys(SUITES, "packages.log")
LOGS |= {"kernels": "kernels.log", "integration": "integration.log"}
DEFAULT_STEPS = ["quick", *SUITES, "sanitizer"]
# What `python -m fewbits.kernels --check` leaves out: large tiles, streams, graphs, FP8 and FP4.
QUICK_TESTS = {
    "kernels": (
        *("test_every_kernel_in_one_short_run", "test_no_op_synchronises"),
        *("test_launches_wait_their_turn", "test_a_captured_graph", "test_a_graph_can_capture"),
        *("test_the_bound_linear_gives", "test_the_reference_is_within_the_bound"),
        *("test_codes_and_scales_are_laid_out", "test_tokens_follow_the_references_logits"),
    ),
    "scaling-meta": ("test_a_card_that_has_fp8", "test_all_three_matmuls_follow_the_recipe"),
}
# The checks end first, so that a kernel that hangs leaves time for the benchmarks.
QUICK_SECONDS, QUICK_CHECK_SECONDS = 240, 135
DESCRIBE, DESCRIBE_SECONDS = [sys.executable, "-m", "fewbits.kernels"], 25
SANITIZERS = "memcheck", "racecheck", "synccheck"
# A kernel that fell back to the reference would pass every test, and prove nothing.
NO_FALLBACK = "error:fewbits is using its slow reference back end for each CUDA kernel"
GRACE_SECONDS = 5  # for pytest to write its report once it is interrupted
MOST_LOGGED_BYTES = 1 << 19  # of one command, from its end
# The report quotes the ends of the first few commands that failed.
QUOTED_FAILURES, QUOTED_LINES, QUOTED_WIDTH = 4, 20, 200
HEADER = "| GPU | Count | Driver | Python | torch | Step | Result | Seconds |\n"
HEADER += "| --- " * 8 + "|\n"
NO_TESTS = 5  # pytest's status for an empty share


def run_until(deadline: float, command: Sequence[str], **options: object) -> int | None:
    """The exit status, or None if time ran out."""
    if time.monotonic() >= deadline:
        return None
    process = subprocess.Popen(command, **options)
    try:
        return process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return None
    finally:
        process.kill()
        process.wait()


def as_code(lines: Sequence[str]) -> str:
    """Indented, so that nothing in the lines can end the block."""
    return "\n".join(f"    {line[:QUOTED_WIDTH]}" for line in lines)


def outcomes_in(reports: Sequence[Path]) -> collections.Counter[str]:
    """Every shard reports a file that it could not collect, which counts once."""
    outcomes = {}
    for report in reports:
        with contextlib.suppress(FileNotFoundError, ElementTree.ParseError):  # pytest was killed
            for case in ElementTree.parse(report).iter("testcase"):
                tags = {child.tag for child in case} & {"failure", "error", "skipped"}
                if case.get("name"):  # an interrupted test has none
                    outcomes[case.get("classname"), case.get("name")] = min(tags, default="passed")
    return collections.Counter(outcomes.values())


class Check:
    def __init__(self, options: argparse.Namespace, machine: Sequence[str], scratch: Path) -> None:
        """``machine`` holds the GPU's name, and the versions of the driver, Python and torch."""
        self.options, self.machine, self.scratch = options, machine, scratch
        self.deadline = time.monotonic() + options.minutes * 60
        self.log, self.failed, self.lock = options.out / LOGS["quick"], False, threading.Lock()
        paths = [ROOT / "scripts"]
        if not options.installed:
            paths += [package / "src" for package in PACKAGES.values()]
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        self.environment |= {"PYTHONUNBUFFERED": "1", "PYTHONWARNINGS": NO_FALLBACK}
        if not options.installed:
            self.environment["HF_HUB_OFFLINE"] = "1"
        self.environment.pop("CI", None)  # there, a missing C++ extension is a failure
        self.failures: list[str] = []
        self.figures: list[str] = []
        for log in *LOGS.values(), "report.md":
            (options.out / log).unlink(missing_ok=True)
        (options.out / "results.md").write_text(HEADER)

    @contextlib.contextmanager
    def at_most(self, seconds: float) -> Iterator[None]:
        deadline = self.deadline
        self.deadline = min(deadline, time.monotonic() + seconds)
        try:
            yield
        finally:
            self.deadline = deadline

    def run(self, command: Sequence[object], **variables: str) -> tuple[int | None, str]:
        """The status as from ``run_until``, and the output, which also goes to the step's log."""
        words = [str(word) for word in command]
        with tempfile.TemporaryFile() as file:
            streams = {"stdout": file, "stderr": subprocess.STDOUT}
            environment = self.environment | variables
            status = run_until(self.deadline, words, cwd=self.scratch, env=environment, **streams)
            file.seek(max(file.seek(0, os.SEEK_END) - MOST_LOGGED_BYTES, 0))
            output = file.read().decode(errors="replace")
        with self.lock, self.log.open("a", encoding="utf-8") as log:
            log.write(f"$ {' '.join(words)}\n{output}\n")
        return status, output

    def quote(self, step: str, output: str) -> None:
        if output.strip():
            self.failures.append(f"### {step}\n\n{as_code(output.splitlines()[-QUOTED_LINES:])}")

    def report(self) -> str:
        """What a maintainer needs to know, in Markdown."""
        with tempfile.TemporaryFile("w+", errors="replace") as file:
            streams = {"stdout": file, "stderr": subprocess.STDOUT}
            run_until(
                time.monotonic() + DESCRIBE_SECONDS, DESCRIBE, env=self.environment, **streams
            )
            file.seek(0)
            facts = [platform.platform(), f"CUDA: {torch.version.cuda}", *file.read().splitlines()]
        sections = {
            "Machine": [as_code(facts)],
            "Steps": [(self.options.out / "results.md").read_text("utf-8").strip()],
            "Failures": self.failures[:QUOTED_FAILURES],
            "Benchmarks": self.figures,
        }
        parts = [
            part for title, texts in sections.items() if texts for part in (f"## {title}", *texts)
        ]
        return "\n\n".join(parts) + "\n"

    def record(self, step: str, start: float, ok: bool, result: str, gpus: int = 1) -> None:
        gpu_name, *versions = self.machine
        result = result if ok else f"**failed**: {result}; see {self.log.name}"
        count, seconds = "0" if self.options.rehearse else str(gpus), time.monotonic() - start
        row = f"| {' | '.join([gpu_name, count, *versions, step, result])} | {seconds:.0f} |\n"
        with self.lock, (self.options.out / "results.md").open("a", encoding="utf-8") as results:
            self.failed |= not ok
            results.write(row)
            print(row, end="", flush=True)

    def command(self, step: str, command: Sequence[object], **variables: str) -> str:
        start = time.monotonic()
        status, output = self.run(command, **variables)
        result = {None: "out of time", 0: "passed"}.get(status, f"exit status {status}")
        self.record(step, start, status == 0, result)
        if status != 0:
            self.quote(step, output)
        return output

    def pytest(self, *arguments: object) -> list[object]:
        plugins = "-p", "device_tests", "-p", "no:cacheprovider"
        device = f"--device-type={'cpu' if self.options.rehearse else 'cuda'}"
        return [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-rsfE",
            *plugins,
            device,
            *arguments,
        ]

    def absent_dependency(self, suite: str) -> str | None:
        if suite not in PACKAGES:
            return None
        _, output = self.run([sys.executable, "-c", f"import fewbits.{suite.replace('-', '_')}"])
        found = re.search(r"ModuleNotFoundError: No module named '(?!fewbits)(\w+)", output)
        return found[1] if found else None

    def test(self, suite: str, gpus: int = 1, only: Sequence[str] = ()) -> None:
        start, step = time.monotonic(), f"quick: {suite}" if only else suite
        if not only and (absent := self.absent_dependency(suite)):
            ok = not self.options.installed
            return self.record(step, start, ok, f"skipped: needs {absent}", gpus)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[:gpus])}
        # Compiling kernels is most of the time, and processes share what they compile.
        shards = self.options.jobs if suite == "kernels" else 1
        if only:
            shards = min(self.options.jobs, 3)
        if shards > 1:
            variables["OMP_NUM_THREADS"] = "2"
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        reports = [folder / f"{index}.xml" for index in range(shards)]

        def run_shard(index: int) -> int | None:
            share = f"--shard={index}/{shards}", f"--junitxml={reports[index]}"
            command = self.pytest(SUITES[suite], *share, f"-k={' or '.join(only)}")
            status, output = self.run([*command, "--continue-on-collection-errors"], **variables)
            if status not in (0, NO_TESTS):
                self.quote(step, output)
            return status

        with ThreadPoolExecutor(shards) as pool:
            statuses = set(pool.map(run_shard, range(shards)))
        counts = outcomes_in(reports)
        notes = [f"{count} {outcome}" for outcome, count in sorted(counts.items())]
        if None in statuses:
            notes.append("out of time")
        elif crashes := statuses - {0, 1, NO_TESTS}:
            notes.append(f"exit status {min(crashes)}")
        # The kernels' tests can always run. The others may all need some other library.
        ran = counts["passed"] > 0 or (suite != "kernels" and not only and counts["skipped"] > 0)
        ok = statuses <= {0, NO_TESTS} and ran
        self.record(step, start, ok, ", ".join(notes) or "no tests", gpus)

    def quick(self) -> None:
        """Every kernel and option once, and then, with the GPU to themselves, the benchmarks."""
        step, check = "quick: every op", [*DESCRIBE, "--check"]
        if self.options.rehearse:  # a checkout may have no compiled kernels to compare
            step, check = "quick: list the back ends", DESCRIBE
        with self.at_most(QUICK_SECONDS - GRACE_SECONDS):
            with self.at_most(QUICK_CHECK_SECONDS), ThreadPoolExecutor() as pool:
                jobs = [pool.submit(self.command, step, check)]
                jobs += [pool.submit(self.test, s, only=names) for s, names in QUICK_TESTS.items()]
            for job in jobs:
                job.result()
            self.benchmark()

    def benchmark(self) -> None:
        self.log = self.options.out / LOGS["benchmark"]
        kernels = [ROOT / "kernels" / "benchmarks" / "gpu.py"]
        training = [PACKAGES["scaling-meta"] / "benchmarks" / "run.py"]
        if self.options.rehearse:
            kernels += "--device=cpu", "--side=256"
            training += "--rehearse", "--width=64", "--no-torchao"
        else:
            training.append("--device=cuda")
        if "benchmark" not in self.options.steps:  # torch.compile would take the quick step's time
            training.append("--no-torchao")
        for step, script in ("benchmark", kernels), ("training benchmark", training):
            rows = self.command(step, [sys.executable, *script]).splitlines()
            if table := "\n".join(row for row in rows if row.startswith("|")):
                self.figures.append(table)

    def sanitizer(self) -> None:
        tests = self.pytest(SUITES["kernels"] / "backends/test_devices.py", "-k", "one_short_run")
        if self.options.rehearse:
            self.command("tests for the sanitizer", tests)
        elif not (program := shutil.which("compute-sanitizer")):
            self.record("sanitizer", time.monotonic(), False, "it is not on the PATH")
        else:
            for tool in SANITIZERS:
                # cuda.bindings asks the driver for functions that it may lack, which is no fault.
                options = f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"
                self.command(tool, [program, *options, *tests], PYTORCH_NO_CUDA_MEMORY_CACHING="1")

    def step(self, name: str, gpu_counts: Sequence[int]) -> None:
        self.log = self.options.out / LOGS[name]
        if name in SUITES:
            for gpus in gpu_counts:
                self.test(name, gpus)
        else:
            getattr(self, name)()


def driver_version() -> str:
    if not shutil.which("nvidia-smi"):
        return "none"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=lambda p: Path(p).resolve(), default=ROOT / "build" / "gpu")
    steps = parser.add_mutually_exclusive_group()
    steps.add_argument(
        "--steps",
        nargs="+",
        choices=list(LOGS),
        default=DEFAULT_STEPS,
        help="what to run, in order; quick takes four minutes at most, benchmarks included",
    )
    steps.add_argument(
        "--suites",
        nargs="+",
        choices=list(SUITES),
        help="short for --steps with these, benchmark and sanitizer",
    )
    parser.add_argument("--gpus", nargs="+", default=["1"], help="how many to use: numbers, or all")
    parser.add_argument("--jobs", type=int, default=min(max((os.cpu_count() or 2) // 2, 1), 8))
    parser.add_argument("--minutes", type=float, default=9.5, help="after which steps fail")
    parser.add_argument(
        "--installed",
        action="store_true",
        help="test the installed packages, and use the model hub",
    )
    parser.add_argument("--rehearse", action="store_true", help="run the same steps on the CPU")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if options.suites:
        options.steps = [*options.suites, "benchmark", "sanitizer"]
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, not {options.jobs}.")
    present = torch.cuda.device_count()
    if not (present or options.rehearse):
        parser.error(
            f"torch {torch.__version__} sees no GPU. --rehearse runs the steps on the CPU."
        )
    allowed = {"all": present} | {str(count): count for count in range(1, present + 1)}
    if not options.rehearse and (unknown := set(options.gpus) - set(allowed)):
        parser.error(f"--gpus takes {', '.join(allowed)} here, not {', '.join(sorted(unknown))}.")
    gpu_counts = [0] if options.rehearse else sorted({allowed[count] for count in options.gpus})
    gpu_name = "CPU rehearsal" if options.rehearse else torch.cuda.get_device_name()
    machine = gpu_name, driver_version(), platform.python_version(), torch.__version__
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(options, machine, Path(scratch))
        print(HEADER, end="")
        for name in dict.fromkeys(options.steps):
            check.step(name, gpu_counts)
        report = check.report()
    (options.out / "report.md").write_text(report, "utf-8")
    print(f"\nFor a bug report, paste this, which is also {options.out / 'report.md'}:\n\n{report}")
    sys.exit(f"Some steps failed. Their logs are in {options.out}." if check.failed else 0)


if __name__ == "__main__":
    main()
