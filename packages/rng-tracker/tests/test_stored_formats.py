"""The streams are a stored format: a seed must give the same run in every later release."""

import hashlib
import json
import struct
from pathlib import Path

import pytest
import torch
from torch import nn

import fewbits.rng_tracker as rng

GOLDEN = Path(__file__).parent / "fixtures" / "streams-v1.json"
KEYS = [(0, ""), (1234, "layers.0.weight"), (1234, "dropout", 7, 3), (-1, "größe", 2**70, -5)]
KEY = rng.key(*KEYS[1])
PLACE = {"global_shape": (2**20, 2**20, 2**34), "offset": (2**19, 5, 2**33 + 3)}


def dropped(t):
    rows = torch.arange(6, device=t.device).view(2, 3) + 2**40
    return rng.dropout(t.fill_(1.5), 0.3, KEY, rows=rows, col_offset=5)


def module_masks(t):
    model = nn.ModuleDict({"drop": nn.Dropout(0.5)})
    rng.key_dropout(model, 1234)
    with rng.dropout_step(7, [2**40, 3]):
        return model.drop(t.fill_(1)) + 2 * model.drop(t)


def model_weights(t):
    def init(module):
        module.weight[:2].normal_()
        module.weight[2].copy_(torch.rand(67))

    return rng.init_model(nn.Linear(67, 6, device=t.device, dtype=t.dtype), 1234, init=init).weight


STREAMS = {
    "uniform_": lambda t: rng.uniform_(t, KEY, -1.0, 2.0),
    "normal_": lambda t: rng.normal_(t, KEY, 0.5, 0.02),
    "trunc_normal_": lambda t: rng.trunc_normal_(t, KEY),
    "far shard": lambda t: rng.normal_(t, KEY, **PLACE),
    "dropout": dropped,
    "key_dropout": module_masks,
    "init_model": model_weights,
}
DTYPES = "float32", "bfloat16", "float16"


def fingerprint(stream, dtype, device):
    t = torch.empty(2, 3, 67, dtype=getattr(torch, dtype), device=device)
    values = STREAMS[stream](t).flatten().tolist()
    digest = hashlib.sha256(struct.pack(f"<{len(values)}f", *values)).hexdigest()
    return {"first": values[:3], "sha256": digest}


@pytest.mark.parametrize("index", range(len(KEYS)))
def test_keys_are_those_of_version_1(index):
    assert rng.key(*KEYS[index]).words.tolist() == json.loads(GOLDEN.read_text())["keys"][index]


def test_a_key_is_the_documented_hash():
    message = struct.pack("<Q2sQ1sQ2s", 2, b"12", 1, b"w", 2, b"-3")
    digest = hashlib.blake2b(message, digest_size=8, person=b"fewbits.key.v1").digest()
    assert struct.pack("<2I", *rng.key(12, "w", -3).words.tolist()) == digest


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("stream", STREAMS)
def test_values_are_those_of_version_1(stream, dtype, device):
    assert fingerprint(stream, dtype, device) == json.loads(GOLDEN.read_text())[f"{stream} {dtype}"]
