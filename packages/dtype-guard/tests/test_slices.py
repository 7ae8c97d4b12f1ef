import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewbits.dtype_guard import SlicesPair

NUMBERS = st.none() | st.integers()
SIDES = st.lists(st.builds(slice, NUMBERS, NUMBERS, NUMBERS), max_size=3).map(tuple)


def test_the_text_is_that_of_nanotrons_checkpoints():
    pairs = (
        SlicesPair((slice(0, 4), slice(None)), (slice(8, 12), slice(None))),
        SlicesPair(local_slices=(slice(4, 6),), global_slices=(slice(-4, None, 2),)),
    )
    text = "0,4,None|None,None,None#8,12,None|None,None,None;4,6,None#-4,None,2"
    assert SlicesPair.tuple_to_str(pairs) == text


@given(st.lists(st.builds(SlicesPair, SIDES, SIDES), max_size=3).map(tuple))
def test_any_pairs_come_back_from_their_text(pairs):
    assert SlicesPair.tuple_from_str(SlicesPair.tuple_to_str(pairs)) == pairs


@pytest.mark.parametrize("text", ["0,1,1", "0,1#0,1,1", "0,1,1#0,x,1", "0,1,1#0,1,1#"])
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="SlicesPair: a"):
        SlicesPair.from_str(text)
