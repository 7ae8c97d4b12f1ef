"""Name patterns, against fnmatch."""

import fnmatch
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewbits.kernels._shared.patterns import NameIndex

PARTS = st.text("ab1[", min_size=1, max_size=3)


@given(
    st.lists(st.lists(PARTS, min_size=1, max_size=4).map(".".join), min_size=1, unique=True),
    st.lists(st.sampled_from(["a", "b", "1", "ab", ".", "*", "?", "[a.]", "[!b]", "["])).map(
        "".join
    ),
)
@settings(max_examples=500)
def test_a_pattern_matches_what_fnmatch_finds_in_some_run_of_whole_parts(names, pattern):
    def runs(parts):
        return (".".join(parts[i:j]) for i, j in itertools.combinations(range(len(parts) + 1), 2))

    expected = [
        name
        for name in names
        if any(run == pattern or fnmatch.fnmatchcase(run, pattern) for run in runs(name.split(".")))
    ]
    if expected:
        assert NameIndex(names).require(pattern, "op", "skip", "parameter") == expected
    else:
        with pytest.raises(ValueError, match="matches no parameter"):
            NameIndex(names).require(pattern, "op", "skip", "parameter")


@given(
    st.lists(st.lists(PARTS, min_size=1, max_size=3).map(".".join), unique=True),
    st.text("ab1.*?", max_size=4),
)
def test_from_the_root_it_matches_a_name_and_those_below_it(names, pattern):
    globs = pattern, f"{pattern}.*"
    expected = [name for name in names if any(fnmatch.fnmatchcase(name, each) for each in globs)]
    assert NameIndex(names).matching(pattern, from_root=True) == expected
