"""What the released version pickled still loads. It wrote the fixtures, so never rewrite them."""

from pathlib import Path

import torch
from samples import assert_same_packed

from fewbits import kernels
from fewbits.kernels import E3M2, E4M3, E5M2, FloatFormat, Key, PackedMatrix, Scheme

FIXTURES = Path(__file__).parent / "fixtures"
X = torch.arange(64.0).view(2, 32) / 7


def packed():
    return kernels.quantize_blocks(X, Scheme.parse("nvfp4"))[0]


def test_data_loads_with_weights_only_once_its_classes_are_allowed():
    with torch.serialization.safe_globals([FloatFormat, Scheme, PackedMatrix]):  # Key always is
        stored = torch.load(FIXTURES / "data-v1.pt", weights_only=True)
    assert_same_packed(stored.pop("packed"), packed())
    assert stored == {"key": Key((1, 2)), "format": E4M3, "scheme": Scheme(E3M2, (2, 16), E5M2)}


def test_every_public_name_loads():
    names = torch.load(FIXTURES / "names-v1.pt", weights_only=False)
    assert len(names) == 27
    assert names == {name: getattr(kernels, name) for name in names}
