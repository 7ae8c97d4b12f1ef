"""A damaged checkpoint is refused quickly and changes nothing, or it loads."""

import json

import pytest
from damage import damaged_bytes, damaged_json, damaged_safetensors, damaged_tensors
from eager_comparison import differences
from fuzzing import fuzz, refused
from safetensors.torch import save
from support import deferred, eager, mlp

from fewbits.meta_init import is_on_meta_device, materialize_module

INDEX = "model.safetensors.index.json"


def test_a_damaged_shard_or_index(tmp_path):
    initial, stored = eager(mlp, 2, 4), mlp(2, 4)
    shards = {
        f"{layer}.safetensors": stored[layer].state_dict(prefix=f"{layer}.") for layer in (0, 1)
    }
    index = {"weight_map": {name: shard for shard in shards for name in shards[shard]}}
    valid = {shard: save(shards[shard]) for shard in shards} | {INDEX: json.dumps(index).encode()}
    materialize_module(deferred(mlp, 2, 4))  # so that its imports are not timed

    def check(case):
        shard = case.random.choice(list(shards))
        name, damage = case.random.choice(
            [
                (INDEX, lambda: damaged_json(case, index).encode()),
                (INDEX, lambda: damaged_bytes(case, valid[INDEX])),
                (shard, lambda: damaged_safetensors(case, valid[shard])),
                (shard, lambda: save(damaged_tensors(case, dict(shards[shard])))),
            ]
        )
        for each, data in (valid | {name: damage()}).items():
            (tmp_path / each).write_bytes(data)
        path = tmp_path if name == INDEX else case.random.choice([tmp_path, tmp_path / name])
        model = deferred(mlp, 2, 4)
        errors = ValueError, FileNotFoundError
        if refused(lambda: materialize_module(model, checkpoint=path), "^materialize_", errors):
            assert is_on_meta_device(model)
            assert differences(initial, materialize_module(model)) == []
        elif name == INDEX and len(json.loads((tmp_path / INDEX).read_bytes())["weight_map"]) == 4:
            assert differences(stored, model) == []

    fuzz(check, 150)


def test_a_shard_name_that_no_file_can_have(tmp_path):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"0.bias": "é" * 128}}))
    with pytest.raises(ValueError, match="over 255 bytes"):
        materialize_module(deferred(mlp), checkpoint=tmp_path)
