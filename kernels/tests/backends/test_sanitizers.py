import pytest
import torch

from fewbits.kernels import E4M3
from fewbits.kernels._backends import cpu


@pytest.mark.native
def test_a_read_of_one_element_too_many_is_caught(path, request):
    if "sanitized" not in request.node.name:
        pytest.skip("only the sanitized builds can notice")
    numbers, codes = (0, 0, 1, 33, 0), torch.empty(33, dtype=torch.uint8)
    buffers = torch.ones(32), None, codes, None, None, None, torch.zeros(())
    with pytest.raises(AssertionError, match="AddressSanitizer: heap-buffer-overflow"):
        cpu.launch(cpu.ENCODE, cpu.describe_format(E4M3), numbers, buffers)
