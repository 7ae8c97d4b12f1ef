"""Runs a library's AVX-512 machine code, as the compiler left it, on the Bochs emulator.

SIMDe compiles the sources to other instructions, so only this shows a compiler's AVX-512 faults
on a processor without it.
"""

import os
import platform
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from runner import NATIVE, RELEASE, Build, Launcher, build_with

from fewbits.kernels._backends.cpu import extension
from fewbits.kernels._backends.cpu.extension import Isa

# None is the installed extension. Bochs 2.7 lacks AVX-512's BF16 instructions.
BUILDS = {"bochs": None, "bochs_clang": Build("clang++", RELEASE, (Isa.AVX512,))}
KERNELS = Path(__file__).parents[1]
# As in bochs_guest.cpp.
ANSWER = 64 << 20
SECTOR, CYLINDERS = 512, 128
CAPACITY = CYLINDERS * 16 * 63 * SECTOR
UNDECODED_GATHER = r"\(invalid\) +; 62.2...[1-7][9a][0-3]"
# The terminal is the one display that needs neither a desktop nor a network port.
SETTINGS = f"""
romimage: file=rom
memory: guest=512, host=512
cpu: model=corei7_icelake_u, ips=1000000, reset_on_triple_fault=0
ata0-master: type=disk, path=disk, mode=flat, cylinders={CYLINDERS}, heads=16, spt=63
boot: disk
pci: enabled=0
display_library: term
sound: driver=dummy
magic_break: enabled=1
panic: action=fatal
info: action=ignore
"""


def missing(build):
    """What this machine lacks, or None."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("g++"):
        return "Linux on x86 and g++"
    if build and (tool := build.missing()):
        return tool
    has_terminal = any(Path("/usr/lib").glob("*/bochs/plugins/libbx_term_gui.so"))
    return None if shutil.which("bochs") and has_terminal else "Bochs (bochs and bochs-term)"


class Bochs(Launcher):
    def __init__(self, build, folder):
        if build:
            build.compile(folder, "kernels")
        library = folder / "libkernels.so" if build else extension.load().module.__file__
        build_with(
            *("g++", "-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", "-ffreestanding"),
            *("-fno-pic", "-fno-exceptions", "-fno-stack-protector", "-nostdlib", "-static"),
            *(f"-I{KERNELS}/csrc", f"-I{KERNELS}/src/fewbits/kernels/_include"),
            *(NATIVE / "bochs_boot.S", NATIVE / "bochs_guest.cpp", "-Wl,--build-id=none"),
            *("-T", NATIVE / "bochs_rom.ld", "-o", folder / "rom"),
        )
        (folder / "bochsrc").write_text(SETTINGS)
        self._library, self._folder, self._process = library, folder, None

    def _start(self):
        with (self._folder / "disk").open("wb") as disk:
            disk.truncate(CAPACITY)
        reading, self._writing = os.pipe()
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                ["bochs", "-q", "-unlock", "-f", "bochsrc"],
                cwd=self._folder,
                env=os.environ | {"TERM": "vt100"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[self._writing],
            )
        os.close(self._writing)
        self._answers = os.fdopen(reading, "rb")
        for message in [], [Path(self._library).read_bytes()]:
            self.exchange(message, [bytearray(1)])

    def exchange(self, message, buffers):
        if self._process is None:
            self._start()
        request, buffers = b"".join(message), list(buffers)
        assert len(request) < CAPACITY - SECTOR, "the call is too large for the emulated disk"
        with (self._folder / "disk").open("r+b") as disk:
            disk.write(struct.pack("=I", -(-len(request) // SECTOR)).ljust(SECTOR) + request)
        dump = f'writemem "/dev/fd/{self._writing}" {ANSWER} {sum(map(len, buffers))}'
        self._process.stdin.write(f"continue\n{dump}\n".encode())
        self._process.stdin.flush()
        for view in buffers:
            if self._answers.readinto(view) != len(view):
                self.close()
                log = (self._folder / "log").read_text()[-1000:]
                if re.search(UNDECODED_GATHER, log):
                    pytest.skip("Bochs 2.7 cannot decode a gather or scatter by registers 16 to 31")
                raise AssertionError(f"Bochs died: {log}")

    def close(self):
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()
            self._answers.close()
        return ""
