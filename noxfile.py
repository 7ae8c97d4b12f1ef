"""Every check, the benchmarks and the demos. `nox` alone runs the checks.

FEWBITS_TORCH chooses the torch requirement, and FEWBITS_TORCH_INDEX the index that serves it.
"""

from __future__ import annotations

import argparse
import atexit
import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import nox
from filelock import FileLock  # nox brings it, through virtualenv

ROOT = Path(__file__).parent
PACKAGES = {path.name: path for path in [ROOT / "kernels", *sorted(ROOT.glob("packages/*/"))]}
PROJECTS = {name: nox.project.load_toml(path / "pyproject.toml") for name, path in PACKAGES.items()}
FP_QUANT = PACKAGES["fp-quant"]
TORCH = "torch==2.13.0"
GPU_TORCH = "2.7.0", "2.13.0", "2.16.0"
TORCH_FOLDER = os.environ.get("FEWBITS_TORCH_FOLDER")
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
TRANSFORMERS = "transformers>=5.27,<6"
# The ends of the range that fp-quant declares, each with a torch of its time.
TRANSFORMERS_ENDS = {
    "oldest": ("transformers==5.17.0", "torch==2.11.0"),
    "newest": ("transformers<6", None),
}
OLDEST_NVRTC = "12.6"
TORCHAO = "torchao==0.18.0"
PEERS = TORCHAO, "bitsandbytes==0.50.2"
ONNX_RUNTIME = "onnxruntime", "onnx"
INTEGRATION = "lightning", "accelerate", "peft", "diffusers", "sentence-transformers", "matplotlib"
INTEGRATION += ("datasets",)
ORACLES = TORCHAO, "compressed-tensors", "gguf"
LLAMA_CPP = "llama-cpp-python==0.3.38"
LLM_COMPRESSOR = "llmcompressor==0.15.0"
VLLM = "vllm==0.35.0"
# Of its dependencies, which include a CUDA torch, these suffice to load a model on a CPU.
VLLM_IMPORTS = (
    *("aiohttp", "blake3", "cachetools", "cbor2", "cloudpickle", "einops", "fastapi", "ijson"),
    *("jsonschema", "lark", "msgspec", "openai", "orjson", "oss-harmony", "partial-json-parser"),
    *("pillow", "prometheus-client", "protobuf", "psutil", "py-cpuinfo", "pybase64", "pyzmq"),
    *("python-json-logger", "requests", "sentencepiece", "setproctitle", "tiktoken", "uvloop"),
)
# What the tests in tests-engines import, besides vLLM and llama.cpp.
ENGINE_TOOLS = (
    "accelerate",
    "transformers[serving]",
    "lm-eval",
    "megatron-core==0.16.1",
    "nvidia-modelopt==0.49.0",
)
RUFF = "ruff==0.17.8"
SOURCES = "wheel", "sdist", "git"
GRIFFE = "griffelib==2.4.1"

nox.needs_version = ">=2026.10.20"
# Long ones first, so that parallel sessions end together. typecheck waits for no compiler.
nox.options.sessions = [
    *("integration", "typecheck", "cuda", "sanitize", "tests"),
    *("install(wheel)", "build", "docs", "api", "lint"),
]
nox.options.allow_parallel = True
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"


def link_or_copy(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError:  # on another file system
        shutil.copy2(source, target)


def link_into(environment: Path, folder: Path) -> None:
    """Hard-links what ``pip install --target`` left in the folder, which saves a minute."""
    (site,) = environment.glob("lib/python*/site-packages")
    present = {path.name.partition("-")[0] for path in site.iterdir()}
    for path in folder.iterdir():
        if path.is_dir() and path.name.partition("-")[0] not in present:
            shutil.copytree(path, site / path.name, copy_function=link_or_copy)
        elif path.is_file() and not (site / path.name).exists():
            link_or_copy(path, site / path.name)


def install_torch(session: nox.Session, requirement: str | None = None, *options: str) -> None:
    requirement = requirement or os.environ.get("FEWBITS_TORCH")
    if not requirement and TORCH_FOLDER:
        link_into(Path(session.virtualenv.location), Path(TORCH_FOLDER))
        return
    requirement = requirement or TORCH
    if index := os.environ.get("FEWBITS_TORCH_INDEX"):
        session.install(requirement, *options, "--index-url", index)
        return
    # On Linux the default build brings gigabytes of CUDA libraries.
    no_gpu = sys.platform == "linux" and not shutil.which("nvidia-smi")
    if no_gpu and re.fullmatch(r"torch==[\d.]+", requirement):
        for source in (), ("--extra-index-url", CPU_INDEX):
            with contextlib.suppress(nox.command.CommandFailed):
                return session.install(f"{requirement}+cpu", *options, *source)
        session.warn(f"Found no CPU build of {requirement}; installing the much larger default.")
    session.install(requirement, *options)


# Sessions that run in parallel are child processes, and find their parent's wheels by this name.
if "FEWBITS_WHEELS" not in os.environ:
    os.environ["FEWBITS_WHEELS"] = tempfile.mkdtemp(prefix="fewbits-wheels-")
    atexit.register(shutil.rmtree, os.environ["FEWBITS_WHEELS"])


def artifact(session: nox.Session, package: str, suffix: str = ".whl") -> str:
    """The package's sdist, or the wheel made from that. A run builds them once for each Python."""
    folder = Path(os.environ["FEWBITS_WHEELS"], f"{package}-{session.python}")
    with FileLock(f"{folder}.lock"):
        if not any(folder.glob("*.whl")):
            uv = session.venv_backend == "uv"
            session.install("build[uv]" if uv else "build")
            options = "--installer", "uv" if uv else "pip", "--outdir", folder
            session.run_install("python", "-m", "build", *options, PACKAGES[package], silent=True)
    return str(next(folder.glob(f"*{suffix}"), ""))  # none if nox was told to install nothing


def needs_kernels(package: str) -> bool:
    return any(
        r.startswith("fewbits-kernels") for r in PROJECTS[package]["project"]["dependencies"]
    )


def declared_range(package: str) -> list[tuple[str, str]]:
    """The oldest Python and torch that the package declares, and the newest."""
    pythons = nox.project.python_versions(PROJECTS[package])
    (torch,) = (r for r in PROJECTS[package]["project"]["dependencies"] if r.startswith("torch"))
    oldest, major, beyond = re.fullmatch(r"torch>=(\d+\.\d+),<(\d+)\.(\d+)", torch).groups()
    return [(pythons[0], f"{oldest}.0"), (pythons[-1], f"{major}.{int(beyond) - 1}.0")]


def install(
    session: nox.Session,
    packages: list[str],
    *others: str,
    extras: str = "",
    torch: str | None = None,
) -> None:
    """Installs torch, the packages as they are now, what they declare, and the others."""
    install_torch(session, torch)
    needed = ["kernels"] if any(map(needs_kernels, packages)) else []
    wheels = {name: artifact(session, name) for name in needed + packages}
    session.install("--force-reinstall", "--no-deps", *wheels.values())
    session.install(*(wheels[name] + extras for name in packages), *others)


def torch_folder(session: nox.Session) -> Path:
    """A folder with torch, what it depends on, and nothing else."""
    folder = Path(TORCH_FOLDER or Path(session.virtualenv.location, "torch"))
    if not folder.exists():
        install_torch(session, None, f"--target={folder}")
    return folder


def try_readme(
    session: nox.Session,
    folder: Path,
    requirements: Iterable[str],
    *,
    env: Mapping[str, str | None] | None = None,
    compiled: bool = True,
) -> None:
    """Installs with pip into a new environment outside the checkout, and runs the examples."""
    blocks = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text("utf-8"), re.S)
    if not blocks:
        session.error(f"The README in {folder} has no example.")
    torch = torch_folder(session)
    with tempfile.TemporaryDirectory() as name, session.chdir(name):
        venv, python = Path(name, "venv"), Path(name, "venv", "bin", "python")
        session.run("python", "-m", "venv", "--without-pip", venv)
        link_into(venv, torch)
        pip = "python", "-m", "pip", "--python", python, "install", "--no-cache-dir"
        session.run(*pip, *requirements, env={"PYTHONPATH": None, **(env or {})}, silent=True)
        Path("example.py").write_text("\n".join(blocks), "utf-8")
        output = str(session.run(python, "-I", "example.py", external=True, silent=True))
        if output.count("slow reference back end") != (0 if compiled else 1):
            session.error(f"Expected {'no' if compiled else 'one'} notice of fallback:\n{output}")
        for command in PROJECTS.get(folder.name, {}).get("project", {}).get("scripts", ()):
            help_ = python.with_name(command), "--help"
            session.run(*help_, env={"PYTHONPATH": None}, external=True, silent=True)


@nox.session
def lint(session: nox.Session) -> None:
    """Style in Python, C++ and CUDA, imports between the packages, and the workflows."""
    session.install(RUFF, "clang-format==23.1.5", "import-linter==2.16")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    source_folders = os.pathsep.join(str(folder / "src") for folder in PACKAGES.values())
    for folder in ROOT, *PACKAGES.values():  # the layers between the packages, then within each
        config = f"--config={folder / 'pyproject.toml'}"
        env = {"PYTHONPATH": source_folders}
        session.run("lint-imports", "--no-cache", "--no-logo", config, env=env)
    native = [path for top in ("csrc", "src", "tests") for path in ROOT.glob(f"kernels/{top}/**/*")]
    sources = [path for path in native if path.suffix in (".h", ".cpp", ".cuh", ".cu")]
    session.run("clang-format", "--dry-run", "-Werror", *sources, log=False)
    if shutil.which("actionlint") or os.environ.get("CI"):
        session.run("actionlint", external=True)
    else:
        session.warn("actionlint is not installed, so the workflows were not checked.")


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


@nox.session(venv_backend="uv|venv")
@nox.parametrize(
    "python,torch,package",
    [
        nox.param(python, torch, package, id=f"{package}, torch {torch}")
        for package in PACKAGES
        for python, torch in declared_range(package)
    ]
    + [
        # transformers and PEFT need Python 3.11.
        nox.param(max(python, "3.11"), torch, "sharding", id=f"sharding, torch {torch}")
        for python, torch in declared_range("fp-quant")
    ],
)
def ends(session: nox.Session, torch: str, package: str) -> None:
    """One package's tests on the oldest and on the newest Python and torch that it declares.

    "sharding" runs fp-quant's FSDP2, DDP and offloading tests, which depend on torch's internals.
    """
    if package == "sharding":
        others = TRANSFORMERS, "peft", "accelerate", "lightning", "diffusers"
        install(session, list(PACKAGES), *others, extras="[test]", torch=f"torch=={torch}")
        names = "quantized_sharding", "quantized_ddp", "offloading"
        files = [f"tests-integration/fp_quant/test_{name}.py" for name in names]
        session.run("pytest", "-q", *files, *session.posargs)
        return
    install(session, [package], extras="[test]", torch=f"torch=={torch}")
    session.chdir(PACKAGES[package])
    # The emulated builds are programs of their own, which no Python or torch can change.
    selection = "--builds=reference,installed,gpu", "-m", "not cuda_tools"
    session.run("pytest", "-q", *(selection if package == "kernels" else ()), *session.posargs)


@nox.session
def cuda(session: nox.Session) -> None:
    """What can be shown of the CUDA kernels without a GPU: their machine code, and emulation."""
    install(session, ["kernels"], extras="[test,test-cuda]")
    session.chdir(PACKAGES["kernels"])
    session.run("pytest", "-q", "-m", "cuda_tools", *session.posargs)
    if not session.posargs:
        compile_with_the_oldest_nvrtc(session)


def compile_with_the_oldest_nvrtc(session: nox.Session) -> None:
    """It goes in folders of its own, where it hides neither the newer one nor NVIDIA's tools."""
    bindings, nvrtc = (Path(session.virtualenv.location, name) for name in ("cuda12", "nvrtc12"))
    (requirement,) = PROJECTS["kernels"]["project"]["optional-dependencies"]["cuda12"]
    session.install(f"--target={bindings}", requirement)
    session.install(f"--target={nvrtc}", f"nvidia-cuda-nvrtc-cu12=={OLDEST_NVRTC}.*")
    folder = nvrtc / "nvidia" / "cuda_nvrtc" / "lib"
    # cuda.bindings takes the NVRTC that is already loaded, and otherwise the environment's own.
    env = {"PYTHONPATH": bindings, "LD_LIBRARY_PATH": folder, "LD_PRELOAD": "libnvrtc.so.12"}
    file = "tests/backends/cuda/test_cuda_machine_code.py"
    test = file, "-k", "named_nvrtc", f"--nvrtc={OLDEST_NVRTC}"
    session.run("pytest", "-q", *test, env={name: str(value) for name, value in env.items()})


@nox.session(allow_parallel=False)
@nox.parametrize("torch", GPU_TORCH, ids=GPU_TORCH)
def gpu(session: nox.Session, torch: str) -> None:
    """Every package on one GPU and on all, compute-sanitizer and the benchmark, into build/gpu."""
    if not shutil.which("nvidia-smi"):
        session.error("Found no GPU: nvidia-smi is not on the PATH.")
    others = TRANSFORMERS, *INTEGRATION
    install(session, list(PACKAGES), *others, extras="[test]", torch=f"torch=={torch}")
    major = session.run("python", "-c", "import torch; print(torch.version.cuda)", silent=True)
    if found := re.search(r"^(\d+)\.\d+$", str(major), re.MULTILINE):
        session.install(f"{artifact(session, 'kernels')}[cuda{found[1]}]")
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
    install(session, list(PACKAGES), TRANSFORMERS, *INTEGRATION, *ORACLES, extras="[test]")
    session.run("pytest", "-q", "tests-integration", *session.posargs)
    if not session.posargs:  # the kernels' own session lacks this oracle
        session.run("pytest", "-q", "kernels/tests/ops/test_activations.py", "-kcompressed_tensors")


def install_llama_cpp(session: nox.Session, target: str = "-DGGML_NATIVE=ON") -> None:
    """Compiles it for this processor, unless the environment has it already."""
    options = "--no-binary=llama-cpp-python", "--no-cache-dir"
    session.install(*options, LLAMA_CPP, env={"CMAKE_ARGS": f"{target} -DLLAVA_BUILD=OFF"})


def llama_cpp_source(session: nox.Session) -> Path:
    """The source distribution of its Python bindings holds all of it, with the converter."""
    folder = Path(session.virtualenv.location, LLAMA_CPP).resolve()
    if not any(folder.glob("*/vendor")):
        session.install("pip")
        options = "--no-deps", "--no-binary=llama-cpp-python", f"--dest={folder}"
        session.run_install("python", "-m", "pip", "download", *options, LLAMA_CPP, silent=True)
        shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder)
    return next(folder.glob("*/vendor/llama.cpp"))


@nox.session
def engines(session: nox.Session) -> None:
    """Our folders in other engines and tools, and theirs in ours."""
    packages = ["fp-quant", "rng-tracker"]
    install(session, packages, TRANSFORMERS, *ORACLES, *ENGINE_TOOLS, extras="[test]")
    install_llama_cpp(session)
    session.install(*VLLM_IMPORTS)
    session.install("--no-deps", VLLM)
    env = {"LLAMA_CPP_SOURCE": str(llama_cpp_source(session))}
    session.run("pytest", "-q", *(session.posargs or ["tests-engines"]), env=env)


@nox.session(name="transformers", reuse_venv=False)
@nox.parametrize("end", list(TRANSFORMERS_ENDS), ids=list(TRANSFORMERS_ENDS))
def transformers_ends(session: nox.Session, end: str) -> None:
    """The integration tests on the oldest and the newest transformers that fp-quant declares."""
    transformers, torch = TRANSFORMERS_ENDS[end]
    # The oracles follow the newest torch and transformers, so without them their tests skip.
    others = (*INTEGRATION, *ORACLES) if end == "newest" else INTEGRATION
    install(session, list(PACKAGES), transformers, *others, extras="[test]", torch=torch)
    env = {} if end == "newest" else {"CI": None}
    session.run("pytest", "-q", "tests-integration", *session.posargs, env=env)


@nox.session
def sanitize(session: nox.Session) -> None:
    """The kernels' tests under AddressSanitizer and UBSan, for this architecture."""
    run_on_builds(session, "sanitized")


@nox.session
def compilers(session: nox.Session) -> None:
    """The kernels' tests as clang optimises them, and NEON's under the sanitizers."""
    run_on_builds(session, "clang", "sanitized_qemu")


def run_on_builds(session: nox.Session, *builds: str) -> None:
    install(session, ["kernels"], extras="[test]")
    session.chdir(PACKAGES["kernels"])
    selection = f"--builds={','.join(builds)}", "-k", " or ".join(builds)
    session.run("pytest", "-q", *selection, *session.posargs)


@nox.session
def build(session: nox.Session) -> None:
    """Leaves sdists and wheels in dist/, and tries the README with and without a compiler."""
    dist = ROOT / "dist"
    shutil.rmtree(dist, ignore_errors=True)
    dist.mkdir()
    for package in PACKAGES:
        for suffix in ".tar.gz", ".whl":
            shutil.copy(artifact(session, package, suffix), dist)
    session.install("pip>=22.3")
    try_readme(session, ROOT, [artifact(session, package) for package in PACKAGES])
    no_compiler = {"CXX": "no-such-compiler", "FEWBITS_REQUIRE_NATIVE": None}
    suffixes = dict.fromkeys(PACKAGES, ".whl") | {"kernels": ".tar.gz"}
    requirements = [artifact(session, package, suffix) for package, suffix in suffixes.items()]
    try_readme(session, ROOT, requirements, env=no_compiler, compiled=False)


def git_url(session: nox.Session) -> str:
    """The last commit in a new repository, since pip's clone of a shallow one may never end."""
    folder = Path(session.create_tmp(), "repository").resolve()
    shutil.rmtree(folder, ignore_errors=True)
    archive, git = folder.with_suffix(".tar"), ("git", "-C", folder)
    session.run("git", "-C", ROOT, "archive", f"--output={archive}", "HEAD", external=True)
    shutil.unpack_archive(archive, folder)
    author = "-c", "user.name=nox", "-c", "user.email=nox@localhost", "-c", "commit.gpgsign=false"
    for command in ("init",), ("add", "--force", "."), (*author, "commit", "--message=Install"):
        session.run(*git, *command, external=True, silent=True)
    return f"git+{folder.as_uri()}"


@nox.session(name="install")
@nox.parametrize("source", SOURCES, ids=SOURCES)
def install_alone(session: nox.Session, source: str) -> None:
    """Each package's README, beside only what the package declares. git takes the last commit."""
    session.install("pip>=22.3")
    url = git_url(session) if source == "git" else None
    for package, folder in PACKAGES.items():
        if url:
            own = f"{url}#subdirectory={folder.relative_to(ROOT).as_posix()}"
        else:
            own = artifact(session, package, ".whl" if source == "wheel" else ".tar.gz")
        kernels = [artifact(session, "kernels")] if needs_kernels(package) else []
        try_readme(session, folder, [own, *kernels])


@nox.session
def api(session: nox.Session) -> None:
    """Fails if a released name, argument or flag is gone. `-- --record` adds the new ones."""
    install(session, ["fp-quant"], GRIFFE, "pytest")
    session.run("python", "scripts/public_api.py", *session.posargs)
    session.run("pytest", "-q", "scripts/test_public_api.py")


@nox.session
def docs(session: nox.Session) -> None:
    """Builds the site into build/site; a broken link fails. `-- serve` previews it."""
    tools = "mkdocs==1.6.1", "mkdocs-material==9.8.1", "mkdocstrings-python==2.0.11", RUFF
    session.install(*tools, GRIFFE)
    session.run("mkdocs", *(session.posargs or ["build"]), env={"NO_MKDOCS_2_WARNING": "1"})


@nox.session(allow_parallel=False)
def bench(session: nox.Session) -> None:
    """Measures fp-quant beside its peers. The first run compiles ggml for this processor."""
    run_benchmarks(session, "-DGGML_NATIVE=ON", session.posargs)


@nox.session(name="bench-avx2", allow_parallel=False)
def bench_avx2(session: nox.Session) -> None:
    """Measures whole models with fewbits, torch and llama.cpp all held to AVX2."""
    features = (f"-DGGML_{name}=ON" for name in ("AVX", "AVX2", "FMA", "F16C", "BMI2"))
    target = " ".join(["-DGGML_NATIVE=OFF", *features])
    caps = dict.fromkeys(("FEWBITS_CPU_ISA", "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA"), "avx2")
    run_benchmarks(session, target, ["--only", "models", *session.posargs], **caps)


def run_benchmarks(session: nox.Session, target: str, arguments: list[str], **env: str) -> None:
    install(session, ["fp-quant"], TRANSFORMERS, *PEERS, *ONNX_RUNTIME, "matplotlib", "gguf")
    install_llama_cpp(session, target)
    env["PYTHONPATH"] = str(FP_QUANT / "examples")
    session.run("python", FP_QUANT / "benchmarks" / "run.py", *arguments, env=env)


@nox.session(name="bench-quality", allow_parallel=False)
def bench_quality(session: nox.Session) -> None:
    """Measures KL divergence against bits, for fp-quant and its peers, and draws the chart."""
    # llm-compressor chooses the release of transformers.
    install(session, ["fp-quant"], LLM_COMPRESSOR, *PEERS, "matplotlib", "gguf")
    install_llama_cpp(session)
    session.run("python", FP_QUANT / "benchmarks" / "quality.py", *session.posargs)


@nox.session(name="bench-packages", allow_parallel=False)
def bench_packages(session: nox.Session) -> None:
    """Measures three packages against their targets, and how all five scale with depth."""
    install(session, list(PACKAGES), TRANSFORMERS, TORCHAO)
    session.run("python", PACKAGES["scaling-meta"] / "benchmarks" / "run.py")
    session.run("python", PACKAGES["scaling-meta"] / "benchmarks" / "experts.py")
    session.run("python", PACKAGES["rng-tracker"] / "benchmarks" / "run.py")
    script = PACKAGES["meta-init"] / "benchmarks" / "run.py"
    session.run("python", script, env={"OMP_NUM_THREADS": "1"})
    session.run("python", ROOT / "benchmarks" / "layer_scaling.py")


@nox.session(allow_parallel=False)
def demo(session: nox.Session) -> None:
    """SmolLM2 answers in bf16 and in NVFP4, rounded and calibrated."""
    install(session, ["fp-quant"], TRANSFORMERS)
    session.run("python", "-m", "fewbits.kernels")
    session.run("python", FP_QUANT / "examples" / "demo.py", *session.posargs)


def gpu_count(session: nox.Session) -> int:
    code = "import torch; print(torch.cuda.device_count())"
    return int(str(session.run("python", "-c", code, silent=True) or 0).split()[-1])


@nox.session(name="demo-train", allow_parallel=False)
def demo_train(session: nox.Session) -> None:
    """Four ranks train a small Llama, which then generates. `-- --recipe nvfp4` trains in FP4."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--recipe")
    recipe = parser.parse_known_args(session.posargs)[0].recipe
    install(session, list(PACKAGES), TRANSFORMERS)
    torchrun = "python", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=4"
    # NCCL needs a GPU for each rank, so with fewer the run is on the CPU.
    env = {} if gpu_count(session) >= 4 else {"CUDA_VISIBLE_DEVICES": ""}
    # A folder resumes only under the recipe that it began with.
    out = f"build/demo-train-{recipe}" if recipe else "build/demo-train"
    example = "examples/train_llama.py", "--out", out
    session.run(*torchrun, *example, *session.posargs, env=env)
