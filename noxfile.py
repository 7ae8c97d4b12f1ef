"""Every check, the benchmark and the demo. `nox` alone runs the checks.

FEWBITS_TORCH chooses the torch requirement, and FEWBITS_TORCH_INDEX the index that serves it.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PACKAGES = {path.name: path for path in [ROOT / "kernels", *sorted(ROOT.glob("packages/*/"))]}
NEED_KERNELS = {"fp-quant", "rng-tracker", "scaling-meta"}
FP_QUANT = PACKAGES["fp-quant"]
TORCH = "torch==2.13.0"
GPU_TORCH = "2.7.0", "2.13.0", "2.16.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
TRANSFORMERS = "transformers>=5.27,<6"
TORCHAO = "torchao==0.18.0"
PEERS = TORCHAO, "bitsandbytes==0.50.2"
INTEGRATION = TRANSFORMERS, "lightning", "accelerate", "peft", "matplotlib", "gguf"
NATIVE = {"FEWBITS_REQUIRE_NATIVE": "1"}

nox.needs_version = ">=2026.10.20"
nox.options.sessions = ["lint", "typecheck", "tests", "cuda", "integration", "sanitize", "build"]
nox.options.allow_parallel = True
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"


def link_into(session: nox.Session, folder: Path) -> None:
    """Hard-links what ``pip install --target`` left in the folder, which saves a minute."""
    (site,) = Path(session.virtualenv.location).glob("lib/python*/site-packages")
    present = {path.name.partition("-")[0] for path in site.iterdir()}
    for path in folder.iterdir():
        if path.is_dir() and path.name.partition("-")[0] not in present:
            shutil.copytree(path, site / path.name, copy_function=os.link)
        elif path.is_file() and not (site / path.name).exists():
            os.link(path, site / path.name)


def install_torch(session: nox.Session, requirement: str | None = None) -> None:
    requirement = requirement or os.environ.get("FEWBITS_TORCH", TORCH)
    if folder := os.environ.get("FEWBITS_TORCH_FOLDER"):
        link_into(session, Path(folder))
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


# Sessions that run in parallel are child processes, and find their parent's wheels by this name.
if "FEWBITS_WHEELS" not in os.environ:
    os.environ["FEWBITS_WHEELS"] = tempfile.mkdtemp(prefix="fewbits-wheels-")
    atexit.register(shutil.rmtree, os.environ["FEWBITS_WHEELS"])


def wheel(session: nox.Session, package: str) -> str:
    """Built once for all the sessions of a run, unless two want it at the same moment."""
    folder = Path(os.environ["FEWBITS_WHEELS"], package)
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        build = "python", "-m", "pip", "wheel", "--no-deps", "-w", draft, PACKAGES[package]
        if session.run_install(*build, silent=True) is None:
            return ""  # nox was told to install nothing
        with contextlib.suppress(OSError):
            draft.rename(folder)
    return str(next(folder.glob("*.whl")))


def install(
    session: nox.Session,
    packages: list[str],
    *others: str,
    extras: str = "",
    torch: str | None = None,
) -> None:
    """Installs torch, the packages as they are now, what they declare, and the others."""
    install_torch(session, torch)
    needed = ["kernels"] if NEED_KERNELS & set(packages) and "kernels" not in packages else []
    wheels = {name: wheel(session, name) for name in needed + packages}
    session.install("--force-reinstall", "--no-deps", *wheels.values())
    session.install(*(wheels[name] + extras for name in packages), *others)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all Python, clang-format on all C++ and CUDA, and actionlint on the workflow."""
    session.install("ruff==0.17.8", "clang-format==23.1.5")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    native = [path for top in ("csrc", "src", "tests") for path in ROOT.glob(f"kernels/{top}/**/*")]
    sources = [path for path in native if path.suffix in (".h", ".cpp", ".cuh", ".cu")]
    session.run("clang-format", "--dry-run", "-Werror", *sources, log=False)
    if shutil.which("actionlint") or os.environ.get("CI"):
        session.run("actionlint", external=True)
    else:
        session.warn("actionlint is not installed, so the workflow was not checked.")


@nox.session
def typecheck(session: nox.Session) -> None:
    """Strict mypy on the packages' source."""
    install_torch(session)
    session.install("mypy==2.5.0", "numpy", "safetensors", "types-tqdm")
    session.run("mypy", *(f"--package=fewbits.{name.replace('-', '_')}" for name in PACKAGES))


@nox.session
@nox.parametrize("package", list(PACKAGES), ids=list(PACKAGES))
def tests(session: nox.Session, package: str) -> None:
    """One package's tests, beside nothing but what it declares."""
    install(session, [package], extras="[test]")
    session.chdir(PACKAGES[package])
    selection = ("-m", "not cuda_tools") if package == "kernels" else ()
    session.run("pytest", "-q", *selection, *session.posargs)


@nox.session
def cuda(session: nox.Session) -> None:
    """What can be shown of the CUDA kernels without a GPU: their machine code, and emulation."""
    install(session, ["kernels"], extras="[test,test-cuda]")
    session.chdir(PACKAGES["kernels"])
    session.run("pytest", "-q", "-m", "cuda_tools", *session.posargs)


@nox.session(allow_parallel=False)
@nox.parametrize("torch", GPU_TORCH, ids=GPU_TORCH)
def gpu(session: nox.Session, torch: str) -> None:
    """Every package on one GPU and on all, compute-sanitizer and the benchmark, into build/gpu."""
    if not shutil.which("nvidia-smi"):
        session.error("Found no GPU: nvidia-smi is not on the PATH.")
    install(session, list(PACKAGES), *INTEGRATION, extras="[test]", torch=f"torch=={torch}")
    major = session.run("python", "-c", "import torch; print(torch.version.cuda)", silent=True)
    if found := re.search(r"^(\d+)\.\d+$", str(major), re.MULTILINE):
        session.install(f"{wheel(session, 'kernels')}[cuda{found[1]}]")
    out = ROOT / "build" / "gpu"
    shutil.rmtree(out / torch, ignore_errors=True)
    options = "--installed", "--gpus", "1", "all", "--minutes=40", "--out", out / torch
    try:
        session.run("python", ROOT / "scripts" / "gpu_check.py", *options, *session.posargs)
    finally:
        tables = [path.read_text().splitlines(True) for path in sorted(out.glob("*/results.md"))]
        if tables:
            rows = [row for table in tables for row in table[2:]]
            (out / "results.md").write_text("".join(tables[0][:2] + rows))


@nox.session
def integration(session: nox.Session) -> None:
    """The packages together, on real models and against peers."""
    install(session, list(PACKAGES), *INTEGRATION, TORCHAO, "compressed-tensors", extras="[test]")
    session.run("pytest", "-q", "tests-integration", *session.posargs)


@nox.session
def sanitize(session: nox.Session) -> None:
    """The kernels' tests under AddressSanitizer and UBSan, for every instruction set."""
    install(session, ["kernels"], extras="[test]")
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


@nox.session(allow_parallel=False)
def bench(session: nox.Session) -> None:
    """Measures fp-quant beside its peers. The first run compiles ggml for this processor."""
    install(session, ["fp-quant"], TRANSFORMERS, *PEERS, "matplotlib")
    ggml = "--no-binary=llama-cpp-python", "--no-cache-dir", "llama-cpp-python==0.3.38"
    session.install(*ggml, env={"CMAKE_ARGS": "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"})
    script = FP_QUANT / "benchmarks" / "run.py"
    session.run("python", script, *session.posargs, env={"PYTHONPATH": str(FP_QUANT / "examples")})


@nox.session(name="bench-packages", allow_parallel=False)
def bench_packages(session: nox.Session) -> None:
    """Measures scaling-meta, rng-tracker and meta-init against their targets."""
    install(session, ["scaling-meta", "rng-tracker", "meta-init"], TRANSFORMERS, TORCHAO)
    session.run("python", PACKAGES["scaling-meta"] / "benchmarks" / "run.py")
    session.run("python", PACKAGES["rng-tracker"] / "benchmarks" / "run.py")
    script = PACKAGES["meta-init"] / "benchmarks" / "run.py"
    session.run("python", script, env={"OMP_NUM_THREADS": "1"})


@nox.session(allow_parallel=False)
def demo(session: nox.Session) -> None:
    """SmolLM2 answers in bf16 and in NVFP4."""
    install(session, ["fp-quant"], TRANSFORMERS)
    session.run("python", "-m", "fewbits.kernels")
    session.run("python", FP_QUANT / "examples" / "demo.py", *session.posargs)
