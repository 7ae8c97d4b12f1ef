"""The programs in examples/originals, each in the style of a library that fewbits can replace."""

import re
from pathlib import Path

import pytest
from training_jobs import run_under_torchrun

EXAMPLES = sorted((Path(__file__).parents[1] / "examples" / "originals").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_passes_its_own_checks_on_the_ranks_that_it_asks_for(example, tmp_path):
    """Each has processes of its own, since some change torch's global state."""
    source = example.read_text()
    command = rf"(?:python|torchrun --nproc-per-node=(\d+)) examples/originals/{example.name}"
    found = re.search(command, source)
    assert found, "The docstring must give the command."
    assert re.search(r"^ *(assert |torch\.testing\.assert_close)", source, re.MULTILINE)
    run_under_torchrun("cpu", int(found[1] or 1), tmp_path, example)
