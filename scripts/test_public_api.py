import argparse

import pytest
from public_api import COMMAND, breakages, extended, promises, stubs

FRONT = 'from ._core import Layer, Pair, cast\n__all__ = ["Layer", "Pair", "cast"]\n'
CORE = """
from dataclasses import dataclass
from typing import NamedTuple
def cast(x, fmt="e4m3", *, key=None): ...
def helper(): ...
class _Base:
    def reset(self): ...
class Pair(NamedTuple):
    codes: int
    scales: int
@dataclass
class Layer(_Base):
    width: int
    @property
    def scale(self): ...
    def resize(self):
        self.rows, self.cols = 1, 1
"""


def package(folder, front=FRONT, core=CORE):
    (folder / "fewbits" / "toy").mkdir(parents=True)
    (folder / "fewbits" / "toy" / "__init__.py").write_text(front)
    (folder / "fewbits" / "toy" / "_core.py").write_text(core)
    return stubs([folder])


def after_edit(tmp_path, old, new):
    assert old in FRONT + CORE
    edited = package(tmp_path / "new", FRONT.replace(old, new), CORE.replace(old, new))
    return list(breakages(package(tmp_path / "old"), edited))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (', "cast"]', "]", "toy.cast"),
        ("key=None", "seed=None", "cast(key)"),
        ("key=None", "key", "cast(key)"),
        ('fmt="e4m3", *', '*, fmt="e4m3"', "cast(fmt)"),
        ("x, fmt", "x, scale=1, fmt", "cast(fmt)"),
        ("e4m3", "e5m2", "cast(fmt)"),
        ("*, key", "*, rows, key", "cast(rows)"),
        ("def reset", "def clear", "Layer.reset"),
        ("self.cols", "self._cols", "Layer.cols"),
        ("codes: int", "shape: int\n    codes: int", "Pair.__new__(codes)"),
        ("def scale", "def _scale", "Layer.scale"),
        ("    @property\n", "", "Layer.scale"),
        ("width: int", "width: int\n    height: int", "Layer.__init__(height)"),
    ],
)
def test_a_breaking_edit_is_named(tmp_path, old, new, named):
    assert any(line.endswith(named) for line in after_edit(tmp_path, old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("key=None", "key=None, rows=None"),
        ("def helper(): ...", ""),
        ("_Base", "_Parent"),
        ("width: int", "width: int\n    height: int = 1"),
        ('__all__ = ["Layer"', 'from ._core import helper\n__all__ = ["helper", "Layer"'),
    ],
)
def test_additions_and_private_changes_pass(tmp_path, old, new):
    assert after_edit(tmp_path, old, new) == []


def test_a_removed_module_is_named(tmp_path):
    assert "Public object was removed: fewbits.toy.cast" in breakages(package(tmp_path), {})


def command(name="convert", flag="--format", extra=None, **changes):
    parser = argparse.ArgumentParser(prog="tool")
    convert = parser.add_subparsers(required=True).add_parser(name)
    convert.add_argument(flag, **{"choices": ["a", "b"], "default": "a", **changes})
    if extra:
        convert.add_argument(extra)
    return {COMMAND: "\n".join(promises(parser))}


@pytest.mark.parametrize(
    ("changes", "breaks"),
    [
        ({"name": "quantize"}, True),
        ({"flag": "--layout"}, True),
        ({"choices": ["a"]}, True),
        ({"default": "b"}, True),
        ({"required": True}, True),
        ({"extra": "out"}, True),
        ({"extra": "--out"}, False),
        ({"choices": ["a", "b", "c"]}, False),
    ],
)
def test_a_command_may_only_accept_more(changes, breaks):
    assert bool(list(breakages(command(), command(**changes)))) == breaks


def test_recording_keeps_every_line_and_then_guards_the_additions(tmp_path):
    longer = CORE.replace("key=None", "key=None, rows=1").replace("reset(self", "reset(self, to=0")
    old, new = package(tmp_path / "old"), package(tmp_path / "new", core=longer)
    recorded = {name: extended(old[name], new[name]) for name in old}
    assert all(set(old[name].splitlines()) < set(recorded[name].splitlines()) for name in old)
    assert {name: extended(recorded[name], new[name]) for name in old} == recorded
    assert not list(breakages(recorded, new))
    lost = sorted(each.rpartition(".")[2] for each in breakages(recorded, old))
    assert lost == ["cast(rows)", "reset(to)"]
