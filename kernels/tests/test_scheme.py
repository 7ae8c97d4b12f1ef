import pickle

import pytest
import torch
from hypothesis import given
from samples import NAMES, schemes

from fewbits.kernels import E2M1, E2M3, E4M3, E8M0, FloatFormat, Scheme


@given(schemes)
def test_a_scheme_survives_text_and_pickle(scheme):
    assert Scheme.parse(str(scheme)) == scheme == pickle.loads(pickle.dumps(scheme))


def test_a_scheme_equal_to_a_named_one_has_its_name():
    assert str(Scheme(E2M1, (1, 16), E4M3)) == "nvfp4"
    assert [str(Scheme.parse(name)) for name in NAMES] == NAMES


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((E8M0, 32), "element"),
        ((FloatFormat(2, 2), 32), "element"),
        ((E2M1, 0), "block"),
        ((E2M1, (1, 2, 3)), "block"),
        ((E2M1, 1.5), "block"),
        ((E2M1, 1 << 70), "block"),
        ((E2M1, 16, E2M3), "scale"),
        ((E2M1, 16, torch.float16), "scale"),
    ],
)
def test_a_bad_field_is_named(fields, message):
    with pytest.raises(ValueError, match=f"Scheme: {message} must be"):
        Scheme(*fields)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'nf4'.*nvfp4, mxfp4"):
        Scheme.parse("nf4")
