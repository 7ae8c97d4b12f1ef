"""A pytest plug-in that keeps the tests of one kind of device, and needs nothing but pytest."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import re
import sys
from unittest import mock

import pytest

# A test that takes a device has the device in its id. The reference path stands in for a GPU's.
_IDS = {"cuda": r"[\[-]cuda:\d", "cpu": r"\[(.*-)?(cpu|reference)[\]-]"}
# Its tests take most of a small GPU's memory, so they stay in one process.
_SERIAL_FILE = "test_large_tensors.py"

if importlib.util.find_spec("hypothesis") is None:
    stand_in = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec("hypothesis", None))
    stand_in.given = lambda *_, **__: pytest.mark.skip("hypothesis is not installed")
    stand_in.settings.return_value = stand_in.example.return_value = lambda test: test
    sys.modules |= {"hypothesis": stand_in, "hypothesis.strategies": stand_in.strategies}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device-type", choices=list(_IDS), default="cuda")
    parser.addoption("--shard", default="0/1", help="INDEX/COUNT: this process's share")


def _runs_on(item: pytest.Item, device_type: str) -> bool:
    if item.get_closest_marker("all_gpus"):  # it takes no device, since it starts its own ranks
        return device_type == "cuda"
    return bool(re.search(_IDS[device_type], item.name))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    index, count = map(int, config.getoption("shard").split("/"))
    chosen = [item for item in items if _runs_on(item, config.getoption("device_type"))]
    items[:] = [
        item
        for place, item in enumerate(chosen)
        if (0 if item.path.name == _SERIAL_FILE else place % count) == index
    ]
