import multiprocessing
import os
from pathlib import Path

import pytest
import torch

from fewbits.kernels import E2M1, E4M3
from fewbits.kernels._backends.cuda import cache, compiler
from fewbits.kernels._backends.cuda.launch import Config
from fewbits.kernels._backends.structs import describe_format

BINARY = bytes(range(256)) * 4096


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWBITS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def never():
    raise AssertionError("this should have been cached")


def test_an_entry_is_built_once():
    assert cache.fetch("key", lambda: BINARY) == cache.fetch("key", never) == BINARY


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-1], lambda b: b[:99] + b"!" + b[100:], lambda b: bytes(len(b))],
)
def test_a_damaged_entry_is_rebuilt_and_repaired(folder, damage):
    cache.fetch("key", lambda: BINARY)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch("key", lambda: b"new") == cache.fetch("key", never) == b"new"


def test_an_entry_under_another_name_is_not_trusted(folder):
    cache.fetch("one", lambda: b"1")
    (first,) = folder.iterdir()
    cache.fetch("two", lambda: b"2")
    (second,) = set(folder.iterdir()) - {first}
    first.replace(second)
    assert cache.fetch("two", lambda: b"again") == b"again"


def test_an_entry_that_cannot_be_replaced_leaves_no_litter(folder):
    cache.fetch("key", lambda: BINARY)
    (entry,) = folder.iterdir()
    entry.unlink()
    entry.mkdir()
    assert cache.fetch("key", lambda: b"new") == b"new"
    assert list(folder.iterdir()) == [entry]


def in_children(count, work):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(count)
    children = [context.Process(target=work, args=(start,)) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * count


def test_eight_ranks_that_start_at_once_all_get_whole_entries(folder):
    def rank(start):
        for key in "abcdefgh":
            start.wait(60)
            for _ in range(3):
                assert cache.fetch(key, lambda: BINARY) == BINARY

    in_children(8, rank)
    assert len(list(folder.iterdir())) == 8
    assert cache.fetch("h", never) == BINARY


def test_a_read_only_home_only_costs_the_caching(tmp_path, monkeypatch):
    monkeypatch.delenv("FEWBITS_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.folder() == tmp_path / ".cache" / "fewbits"
    tmp_path.chmod(0o555)

    def as_an_ordinary_user(_):
        if os.getuid() == 0:  # root may write anywhere
            os.setuid(65534)
        assert cache.fetch("key", lambda: BINARY) == BINARY

    in_children(1, as_an_ordinary_user)
    assert not list(tmp_path.iterdir())


def test_a_user_with_no_home_needs_no_cache(monkeypatch):
    def no_home():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.delenv("FEWBITS_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(Path, "home", no_home)
    assert cache.fetch("key", lambda: BINARY) == BINARY


def test_sources_options_and_compiler_version_are_all_in_the_key(monkeypatch):
    builds, sources = [], dict(compiler.sources())
    config = Config(describe_format(E4M3), 90, torch.float32, True)
    monkeypatch.setattr(compiler, "build", lambda *arguments: builds.append(arguments) or BINARY)
    monkeypatch.setattr(compiler, "sources", lambda: sources)
    monkeypatch.setattr(compiler, "version", lambda: (13, 0))

    def is_built(file="elementwise.cu", **changes):
        builds.clear()
        compiler.cubin(file, config._replace(**changes))
        return bool(builds)

    assert is_built()
    assert not is_built()
    assert is_built("dequantize.cu")
    assert is_built(arch=80)
    assert is_built(scheme=describe_format(E2M1))
    sources["codec.h"] += "\n"
    assert is_built()
    monkeypatch.setattr(compiler, "version", lambda: (13, 1))
    assert is_built()


def test_no_source_hides_another_of_the_same_name():
    files = [path for folder in compiler.SOURCE_FOLDERS for path in folder.rglob("*.*")]
    assert sorted(path.name for path in files) == sorted(compiler.sources())
