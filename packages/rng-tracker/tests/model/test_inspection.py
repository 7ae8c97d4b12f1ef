import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fewbits.rng_tracker import key_dropout


class FixedRate(nn.Module):
    def forward(self, x):
        return torch.nn.functional.dropout(x, 0.1)


class FixedAttentionRate(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)


class OnlyMentionsDropout(nn.Module):
    def forward(self, x):
        # Not F.dropout(x), and no dropout_p=rate.
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.0)


@pytest.mark.parametrize("kind", [FixedRate, FixedAttentionRate])
def test_a_rate_that_is_written_into_forward_is_reported(kind):
    with pytest.warns(UserWarning, match="calls a dropout function"):
        assert list(key_dropout(nn.Sequential(kind()), 1)) == ["0"]


def test_comments_and_a_rate_of_zero_are_not_dropout():
    assert key_dropout(OnlyMentionsDropout(), 1) == {}
