"""fewbits-quant and the file system: permissions, mounts, links, signals and repeatable bytes."""

import contextlib
import ctypes
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import assert_same_bits, saved

from fewbits.fp_quant._cli import compare, convert
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant._io.folder import writer
from fewbits.fp_quant.hf import load_pretrained

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="It uses Linux's capabilities and mounts."),
    pytest.mark.filterwarnings("always"),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("llama", "plain")
    return tmp_path


@pytest.fixture
def command(capsys):
    def run(*arguments, code=0):
        capsys.readouterr()
        with without_root_powers():
            assert main([*arguments, "--quiet"]) == code
        return capsys.readouterr().err

    return run


@contextlib.contextmanager
def without_root_powers():
    """Permissions bind root too while this thread has no effective capabilities."""
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective, sets[0] = sets[0], 0
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        libc.capset(header, sets)


def contents(folder):
    folder = Path(folder)
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def fills_and_replaces(command, out):
    command("convert", "plain", "expected", "--scheme=fp8")
    before = set(os.listdir(out))  # noqa: PTH208
    command("convert", "plain", out, "--shard-mb=1")
    Path(out, "stale.txt").touch()
    assert command("convert", "plain", out, "--scheme=fp8", "--force") == ""
    assert contents(out) == contents("expected") | dict.fromkeys(map(Path, before), False)


@pytest.mark.parametrize("how", [("-t", "tmpfs", "tmpfs"), ("--bind", "volume")], ids=" ".join)
def test_a_mount_point_is_filled_and_replaced(how, command):
    for name in "out", "volume":
        Path(name).mkdir()
    if subprocess.run(["mount", *how, "out"], capture_output=True).returncode:
        pytest.skip("This user may not mount file systems.")
    try:
        Path("out/lost+found").mkdir()
        fills_and_replaces(command, "out")
    finally:
        subprocess.run(["umount", "--lazy", "out"], check=True)


def test_a_folder_in_a_read_only_parent_is_filled_and_replaced(command):
    Path("parent/out").mkdir(parents=True)
    Path("parent").chmod(0o555)
    fills_and_replaces(command, "parent/out")


@pytest.mark.parametrize(
    "arguments",
    [
        ("convert", "plain", "closed/out"),
        ("convert", "plain", "closed"),
        ("compare", "plain", "--plot=closed/plot.png"),
    ],
    ids=" ".join,
)
def test_an_output_that_cannot_be_written_fails_first(arguments, command, folder, monkeypatch):
    for module in convert, compare:
        monkeypatch.setattr(module, "Source", lambda *_: pytest.fail("The work began."))
    Path("closed").mkdir(0o555)
    error = command(*arguments, code=1)
    assert f"Cannot write in '{folder / 'closed'}': Permission denied" in error


@pytest.mark.parametrize("mode", [0o700, 0o2770], ids=oct)
def test_a_folder_keeps_its_mode(mode, command):
    Path("out").mkdir()
    Path("out").chmod(mode)
    for options in (), ("--force",):
        command("convert", "plain", "out", *options)
        assert stat.S_IMODE(Path("out").stat().st_mode) == mode


@pytest.mark.parametrize("format", ["fewbits", "compressed-tensors"])
def test_the_same_command_writes_the_same_bytes(format, command):
    results = []
    for _ in range(10):  # two keys in a random order agree ten times in one run of 512
        command("convert", "plain", "out", "--force", f"--format={format}")
        results.append(contents("out"))
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize(
    "name", ["INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU", "PWR", "RTMIN"]
)
def test_a_signal_leaves_nothing_behind_even_if_it_comes_twice(name, folder, monkeypatch):
    number, delete = getattr(signal, f"SIG{name}"), shutil.rmtree

    def send(*_):
        assert signal.getsignal(number) != signal.SIG_DFL, "It would end the process at once."
        signal.raise_signal(number)

    monkeypatch.setattr(writer.ShardWriter, "finish", send)
    monkeypatch.setattr(shutil, "rmtree", lambda *args, **kw: (send(), delete(*args, **kw)))
    default = signal.default_int_handler if name == "INT" else signal.SIG_DFL
    before, previous = contents(folder), signal.signal(number, default)
    with pytest.raises(SystemExit, match=str(128 + number)):
        raise SystemExit(main(["convert", "plain", "out"]))
    assert signal.signal(number, previous) == default
    assert contents(folder) == before


def test_a_hangup_is_ignored_under_nohup(command, monkeypatch):
    monkeypatch.setattr(writer, "copy_companions", lambda *_: signal.raise_signal(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    command("convert", "plain", "out")
    signal.signal(signal.SIGHUP, previous)
    assert Path("out/config.json").is_file()


@pytest.mark.parametrize("mode", [0o755, 0o555], ids=["exchanged", "filled in place"])
def test_an_interrupt_at_any_rename_restores_the_old_result(mode, command, monkeypatch):
    Path("parent").mkdir()
    command("convert", "plain", "parent/out")
    Path("parent").chmod(mode)
    before, rename, left = contents("parent"), Path.rename, 0

    def interrupted(source, target):
        nonlocal left
        result, left = rename(source, target), left - 1
        if left == 0:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(Path, "rename", interrupted)
    for count in range(1, 50):
        left = count
        with without_root_powers():
            if main(["convert", "plain", "parent/out", "--force", "--scheme=fp8", "--quiet"]) == 0:
                break
        assert contents("parent") == before
    assert 3 < count < 49


def test_an_old_result_that_cannot_be_deleted_is_named(command, folder):
    command("convert", "plain", "out")
    Path("out/locked").mkdir()
    Path("out/locked/file").touch()
    Path("out/locked").chmod(0o555)
    warning = command("convert", "plain", "out", "--force")
    (old,) = folder.glob(".out.*")
    assert f"warning: Could not delete '{old}'" in warning
    assert not Path("out/locked").exists()


def test_the_draft_of_a_killed_run_is_named_and_does_not_block_the_next(command):
    Path("out/.out.0123456789abcdef.tmp").mkdir(parents=True)
    assert ".out.0123456789abcdef.tmp" in command("convert", "plain", "out")
    assert Path("out/config.json").is_file()


@pytest.mark.parametrize("name", ["", "config.json", "model.safetensors", "tokenizer.json"])
def test_an_unreadable_file_is_named_before_the_work(name, command, monkeypatch):
    monkeypatch.setattr(convert, "plan", lambda *_: pytest.fail("The work began."))
    Path("plain", name).chmod(0)
    assert f"Permission denied: '{Path('plain', name)}" in command(
        "convert", "plain", "out", code=1
    )


@pytest.mark.parametrize("name", ["plain", "out", "plain/config.json", "plain/model.safetensors"])
def test_a_loop_of_links_is_named(name, command):
    if Path(name).exists():
        Path(name).rename("elsewhere")
    Path(name).symlink_to(Path(name).name)
    error = command("convert", "plain", "out", code=1)
    assert "Too many levels of symbolic links" in error
    assert name in error


def test_a_broken_link_is_named(command):
    for name, code in ("tokenizer.json", 0), ("model.safetensors", 1):
        Path("plain", name).unlink()
        Path("plain", name).symlink_to("../blobs/gone")
        error = command("convert", "plain", f"out{code}", code=code)
        assert f"link to '../blobs/gone', which does not exist: 'plain/{name}'" in error


@pytest.mark.parametrize("name", ["n" * 250, "\U0001f999" * 63], ids=["ascii", "emoji"])
def test_long_names_work_and_longer_ones_are_named(name, command):
    assert "There is no folder" in command("inspect", name, code=1)
    for options in (), ("--force",):
        command("convert", "plain", name, *options)
    command("convert", "plain", "out")
    assert_same_bits(load_pretrained(name), load_pretrained("out"))
    assert "File name too long" in command("convert", "plain", name * 2, code=1)
    assert "File name too long" in command("inspect", name * 2, code=1)
