"""Every check, the benchmark and the demo. `nox` alone runs the checks.

FEWBITS_TORCH chooses the torch requirement, and FEWBITS_TORCH_INDEX the index that serves it.
"""

from __future__ import annotations

import functools
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PACKAGES = {"kernels": ROOT / "kernels", "fp-quant": ROOT / "packages" / "fp-quant"}
FP_QUANT = PACKAGES["fp-quant"]
TORCH = "torch==2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
TRANSFORMERS = "transformers>=5,<6"
TORCHAO = "torchao==0.18.0"
PEERS = TORCHAO, "bitsandbytes==0.50.2"
NATIVE = {"FEWBITS_REQUIRE_NATIVE": "1"}

nox.options.sessions = ["lint", "typecheck", "tests", "integration", "sanitize", "build"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"


def install_torch(session: nox.Session) -> None:
    requirement = os.environ.get("FEWBITS_TORCH", TORCH)
    if index := os.environ.get("FEWBITS_TORCH_INDEX"):
        session.install(requirement, "--index-url", index)
        return
    # On Linux the default build brings gigabytes of CUDA libraries.
    no_gpu = sys.platform == "linux" and not shutil.which("nvidia-smi")
    if no_gpu and re.fullmatch(r"torch==[\d.]+", requirement):
        for source in (), ("--extra-index-url", CPU_INDEX, "--retries", "1"):
            command = "python", "-m", "pip", "install", f"{requirement}+cpu", *source
            output = session.run_install(*command, silent=True, success_codes=[0, 1])
            if "ERROR: " not in str(output):
                return
        session.warn(f"Found no CPU build of {requirement}; installing the much larger default.")
    session.install(requirement)


@functools.cache
def wheel_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fewbits-wheels-")


def wheel(session: nox.Session, package: str) -> str:
    """Built once for all the sessions of a run."""
    folder = Path(wheel_folder().name, package)
    if not any(folder.glob("*.whl")):
        build = "python", "-m", "pip", "wheel", "--no-deps", "-w", folder, PACKAGES[package]
        session.run(*build, silent=True)
    return str(next(folder.glob("*.whl")))


def install(session: nox.Session, package: str, *others: str, extras: str = "") -> None:
    """Installs torch, the package as it is now, what it declares, and the others."""
    install_torch(session)
    wheels = [wheel(session, name) for name in dict.fromkeys(["kernels", package])]
    session.install("--force-reinstall", "--no-deps", *wheels)
    session.install(*wheels[:-1], wheels[-1] + extras, *others)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all Python, and clang-format on all C++."""
    session.install("ruff==0.17.8", "clang-format==23.1.5")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    native = [*PACKAGES["kernels"].glob("csrc/**/*"), *PACKAGES["kernels"].glob("tests/native/*")]
    sources = [path.relative_to(ROOT) for path in native if path.suffix in (".h", ".cpp")]
    session.run("clang-format", "--dry-run", "-Werror", *sources, log=False)


@nox.session
def typecheck(session: nox.Session) -> None:
    """Strict mypy on the packages' source."""
    install_torch(session)
    session.install("mypy==2.5.0", "numpy", "safetensors", "types-tqdm")
    session.run("mypy", "-p", "fewbits.kernels", "-p", "fewbits.fp_quant")


@nox.session
@nox.parametrize("package", list(PACKAGES), ids=list(PACKAGES))
def tests(session: nox.Session, package: str) -> None:
    """One package's tests, beside nothing but what it declares."""
    install(session, package, extras="[test]")
    session.chdir(PACKAGES[package])
    session.run("pytest", "-q", *session.posargs)


@nox.session
def integration(session: nox.Session) -> None:
    """The packages together, on real models and against peers."""
    install(session, "fp-quant", TRANSFORMERS, TORCHAO, extras="[test]")
    session.run("pytest", "-q", "tests-integration", *session.posargs)


@nox.session
def sanitize(session: nox.Session) -> None:
    """The kernels' tests under AddressSanitizer and UBSan, for every instruction set."""
    install(session, "kernels", extras="[test]")
    session.chdir(PACKAGES["kernels"])
    builds = "--builds=sanitized,sanitized_qemu"
    session.run("pytest", "-q", builds, "-k", "sanitized", *session.posargs)


@nox.session
def build(session: nox.Session) -> None:
    """Builds sdists, and wheels from them, into dist/; tries them with and without a compiler."""
    install_torch(session)
    session.install("build", "numpy", "safetensors", "tqdm")
    dist = ROOT / "dist"
    shutil.rmtree(dist, ignore_errors=True)
    for folder in PACKAGES.values():
        session.run("python", "-m", "build", "-o", dist, folder, env=NATIVE, silent=True)
    example = ROOT / "README.md"
    session.chdir(session.create_tmp())
    Path("example.py").write_text(example.read_text().split("```python\n")[1].split("```")[0])
    no_compiler = {"CXX": "no-such-compiler", "FEWBITS_REQUIRE_NATIVE": None}
    for artifacts, environment, warnings in ("*.whl", {}, 0), ("*.tar.gz", no_compiler, 1):
        options = "--force-reinstall", "--no-deps", "--no-cache-dir"
        session.install(*options, *dist.glob(artifacts), env=environment)
        output = str(session.run("python", "example.py", silent=True))
        if output.count("slow reference back end") != warnings:
            session.error(f"Expected {warnings} notices of the reference back end in:\n{output}")


@nox.session
def bench(session: nox.Session) -> None:
    """Measures fp-quant beside its peers. The first run compiles ggml for this processor."""
    install(session, "fp-quant", TRANSFORMERS, *PEERS, "matplotlib")
    ggml = "--no-binary=llama-cpp-python", "--no-cache-dir", "llama-cpp-python==0.3.38"
    session.install(*ggml, env={"CMAKE_ARGS": "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"})
    script = FP_QUANT / "benchmarks" / "run.py"
    session.run("python", script, *session.posargs, env={"PYTHONPATH": str(FP_QUANT / "examples")})


@nox.session
def demo(session: nox.Session) -> None:
    """SmolLM2 answers in bf16 and in NVFP4."""
    install(session, "fp-quant", TRANSFORMERS)
    session.run("python", "-m", "fewbits.kernels")
    session.run("python", FP_QUANT / "examples" / "demo.py", *session.posargs)
