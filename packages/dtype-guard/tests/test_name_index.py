from fnmatch import fnmatchcase

from hypothesis import given, settings
from hypothesis import strategies as st

from fewbits.dtype_guard._name_index import candidates

WILDCARDS = ["*", "?", "[ab]", "[!a]", "[]a]", "[!]]", "[[]", "[.]", "[a-b]"]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.text("ab.[]!", max_size=8), min_size=1, max_size=6), st.data())
def test_the_index_loses_no_match(names, data):
    globs = [
        "".join(data.draw(st.sampled_from([c] * 9 + WILDCARDS)) for c in name)
        for name in names * (16 // len(names))
    ]
    for glob, found in zip(globs, candidates(names, globs), strict=True):
        matches = {i for i, each in enumerate(names) if fnmatchcase(f".{each}.", f"*.{glob}.*")}
        assert matches <= set(found)


def test_a_glob_for_each_layer_visits_only_that_layer():
    names = [f"block_{index}.norm.weight" for index in range(100)]
    globs = [f"*k_{index}.n*" for index in range(100)]
    assert list(candidates(names, globs)) == [[index] for index in range(100)]
