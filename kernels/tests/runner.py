"""Builds the kernels as a stand-alone program, and sends the cpu back end's calls to it."""

import ctypes
import platform
import shutil
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

from fewbits.kernels._backends.cpu import Addresses, all_buffers, extension
from fewbits.kernels._backends.cpu.extension import Isa
from fewbits.kernels._backends.structs import NO_SCHEME, describe_draw
from fewbits.kernels._decoder.validation import tensors_in

NATIVE = Path(__file__).parent / "native"
# Forced inlining multiplies the time to compile, and only the speed depends on it.
QUICKLY = "-DFEWBITS_INLINE=inline -DFEWBITS_INLINE_LAMBDA="
SANITIZE = f"-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all {QUICKLY}"
X86 = (Isa.SCALAR, Isa.AVX2, Isa.AVX512, Isa.AVX512_BF16)
ARM_COMPILER = "aarch64-linux-gnu-g++"
# LeakSanitizer needs ptrace, which qemu-user lacks; the x86 build looks for leaks.
QEMU = ("env", "ASAN_OPTIONS=detect_leaks=0", "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
ON_ARM = platform.machine() in ("aarch64", "arm64")
# What CMake gives the extension. GCC 12 once went wrong only at this level, with inlining forced.
RELEASE = "-O3 -DNDEBUG"
_library = extension.load()
_SUPPORTED = (Isa.SCALAR,) if isinstance(_library, str) else _library.supported
# A level that adds only integer kernels needs no run of its own where a higher one uses them.
NATIVE_ISAS = tuple(isa for isa in _SUPPORTED if isa != Isa.AVX512_VNNI or isa == _SUPPORTED[-1])


@dataclass(frozen=True)
class Build:
    compiler: str
    flags: str
    isas: tuple
    emulate_avx512: bool = False
    emulator: tuple = ()

    def missing(self):
        """What this machine lacks for the build, or None."""
        if self.emulate_avx512 and (ON_ARM or not self._has_simde()):
            return "an x86 processor and SIMDe (libsimde-dev)"
        tools = ("cmake", self.compiler, *self.emulator[2:3])
        return next((tool for tool in tools if not shutil.which(tool)), None)

    def emulation(self, isa):
        """What stands in for the processor, or None."""
        if self.emulate_avx512 and isa >= Isa.AVX512:
            return "simde"
        return "qemu" if self.emulator else None

    def compile(self, folder, target):
        build_with(
            *("cmake", "-S", NATIVE, "-B", folder),
            f"-DCMAKE_CXX_COMPILER={shutil.which(self.compiler)}",
            f"-DCMAKE_CXX_FLAGS={self.flags}",
            f"-DTESTED={';'.join(isa.name.lower() for isa in self.isas)}",
            f"-DEMULATE_AVX512={self.emulate_avx512}",
        )
        build_with("cmake", "--build", folder, "--parallel", "3", "--target", target)

    def _has_simde(self):
        command = [self.compiler, "-xc++", "-E", "-include", "simde/simde-arch.h", "/dev/null"]
        if not shutil.which(self.compiler):
            return False
        return subprocess.run(command, capture_output=True).returncode == 0


BUILDS = {
    "simde": Build("g++", f"-O1 {QUICKLY}", X86[2:], emulate_avx512=True),
    "qemu": Build(ARM_COMPILER, RELEASE, (Isa.NEON,), emulator=QEMU),
    "gcc": Build("g++", RELEASE, NATIVE_ISAS),
    "clang": Build("clang++", RELEASE, NATIVE_ISAS),
    "sanitized": Build(
        "g++", SANITIZE, (Isa.SCALAR, Isa.NEON) if ON_ARM else X86, emulate_avx512=not ON_ARM
    ),
    "sanitized_qemu": Build(ARM_COMPILER, SANITIZE, (Isa.NEON,), emulator=QEMU),
}


def memory_of(tensor):
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def build_with(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:6000]


class Program:
    """A child process that takes a message and answers with the new contents of its buffers."""

    def __init__(self, command, log):
        self._command, self._log, self._process = command, log, None

    def exchange(self, message, buffers):
        if self._process is None:
            pipe = subprocess.PIPE
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=log)
        self._process.stdin.writelines(message)
        self._process.stdin.flush()
        for view in buffers:
            if self._process.stdout.readinto(view) != len(view):
                raise AssertionError(f"the program died: {self.close()}")

    def close(self):
        """Stops the program, and returns its complaint if it has one."""
        process, self._process = self._process, None
        if process is None:
            return ""
        process.communicate()
        return process.returncode and f"status {process.returncode}\n{self._log.read_text()}"


class Launcher:
    """Stands in for ``_cpu.launch``, over ``exchange``. native/protocol.h is the other end."""

    def launch(self, isa, op, scheme, numbers, buffers, draw=None):
        scheme, options = scheme[: len(NO_SCHEME)], scheme[len(NO_SCHEME) :] + describe_draw(draw)
        message = [struct.pack("=8q", op, isa, 3, *numbers), scheme]
        views = []
        for buffer in all_buffers(buffers, draw):
            if is_list := isinstance(buffer, Addresses):
                message.append(struct.pack("=q", -len(buffer.tensors)))
            for tensor in buffer.tensors if is_list else [buffer]:
                views.append(b"" if tensor is None else memory_of(tensor))
                message += struct.pack("=q", len(views[-1])), views[-1]
        self.exchange([*message, options], filter(len, views))


class Runner(Program, Launcher):
    def __init__(self, build, folder):
        build.compile(folder, "runner")
        super().__init__([*build.emulator, folder / "runner"], folder / "stderr")

    def decode(self, isa, step, tables, others):
        """Stands in for the decoder's ``launch``, with three threads."""
        step = ctypes.create_string_buffer(struct.pack("=2i", isa, 3) + step[8:], len(step))
        tensors = {
            tensor.data_ptr(): tensor for part in others for tensor in tensors_in(tuple(part))
        }
        tables, views = [step, *map(memory_of, tables)], list(map(memory_of, tensors.values()))
        message = [b"D", struct.pack("=q", len(tables) + len(views))]
        for index, view in enumerate(tables + views):
            message += (
                struct.pack("=3q", ctypes.addressof(view), len(view), index < len(tables)),
                view,
            )
        self.exchange(message, views)
