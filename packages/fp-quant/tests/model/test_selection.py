import copy
import cProfile
import fnmatch
import re

import pytest
import torch
from models import TOKENS, TinyLM, packed_bytes, snapshot
from torch import nn

from fewbits.fp_quant import Scheme, dequantize_model, quantize, quantize_model, quantize_transform

SHARED, MIDDLE, OUT, EMBED = "layers.0.weight", "layers.2.weight", "out.weight", "embed.weight"


@pytest.mark.parametrize(
    ("schemes", "expected"),
    [
        ({"out": "fp8", "*": "nvfp4"}, {SHARED: "nvfp4", MIDDLE: "nvfp4", OUT: "fp8"}),
        ({"layers": None, "*": Scheme.parse("mxfp4")}, {OUT: "mxfp4"}),
        ({"layers.3": "fp8", "layers": "mxfp6"}, {SHARED: "fp8", MIDDLE: "mxfp6"}),
        ({"embed": "fp8"}, {EMBED: "fp8"}),
        ({"lm_head": "fp8", "emb*": "fp8"}, {EMBED: "fp8"}),
        (
            {"weight": "fp8", "lm_head": "mxfp6"},
            {EMBED: "mxfp6"} | dict.fromkeys([SHARED, MIDDLE, OUT], "fp8"),
        ),
    ],
)
def test_the_first_pattern_decides_and_only_a_narrow_one_takes_the_vocabulary(schemes, expected):
    model = TinyLM()
    dense = dict(model.named_parameters())
    report = quantize_model(model, schemes)
    assert {layer.name: str(layer.scheme) for layer in report.layers} == expected
    for name, scheme in expected.items():
        alone = quantize(dense[name], scheme, scales="search")
        assert packed_bytes(model.get_parameter(name)) == packed_bytes(alone)
    assert model.lm_head.weight is model.embed.weight
    assert model.layers[3].weight is model.layers[0].weight
    torch.testing.assert_close(model(TOKENS), dequantize_model(copy.deepcopy(model))(TOKENS))


def test_the_report_says_why_a_mapping_left_a_weight_and_skip_wins():
    schemes = {"layers.0": None, "out": "fp8", "embed": "fp8"}
    skipped = quantize_model(TinyLM(), schemes, skip="lm_head").skipped
    assert skipped[SHARED] == "the scheme pattern 'layers.0' maps to None"
    assert skipped[MIDDLE] == "matches no scheme pattern"
    assert skipped[EMBED] == "tied to lm_head.weight (matches skip pattern 'lm_head')"


@pytest.mark.parametrize(
    ("schemes", "kind", "message"),
    [
        ({}, ValueError, "mapping from patterns to schemes is empty"),
        ({"layer": "fp8"}, ValueError, "scheme pattern 'layer' matches no .* Near matches: layers"),
        ({"out": "fp8", "layers": "int4"}, ValueError, "Unknown scheme 'int4'"),
        ({nn.Linear: "fp8"}, TypeError, "takes names or globs"),
        ({"*": "nvfp4", "out": "fp8"}, ValueError, r"'out' has no effect, because '\*' comes"),
        ({"embed": "fp8", "lm_head": None}, ValueError, "give tied weights one scheme"),
    ],
)
def test_a_bad_mapping_is_an_error_and_the_model_is_untouched(schemes, kind, message):
    model = TinyLM()
    before = snapshot(model)
    with pytest.raises(kind, match=message):
        quantize_model(model, schemes)
    assert snapshot(model) == before


def test_tables_that_cannot_be_looked_up_packed_are_left_alone():
    tables = {"renormed": nn.Embedding(8, 8, max_norm=1), "bag": nn.EmbeddingBag(8, 8)}
    report = quantize_model(nn.ModuleDict(tables), dict.fromkeys(tables, "fp8"))
    assert "max_norm" in report.skipped["renormed.weight"]
    assert "EmbeddingBag" in report.skipped["bag.weight"]


def test_calibration_says_that_an_untied_embedding_is_plainly_rounded():
    model = nn.Sequential(nn.Embedding(11, 8))
    report = quantize_model(model, {"0": "fp8"}, calibration=[TOKENS])
    assert report.uncalibrated == {"0.weight": "an embedding, which is only looked up"}


def test_a_meta_weight_is_chosen_whatever_its_class_since_loading_replaces_it():
    class Marked(nn.Parameter):
        pass

    model = nn.Sequential(nn.Linear(32, 32, device="meta"))
    model[0].weight = Marked(model[0].weight.detach())
    weight = quantize_transform(model, "fp8")("0.weight", torch.ones(32, 32))
    assert str(weight.scheme) == "fp8"


@pytest.mark.parametrize("form", ["layers.block_{}", "*.block_{}.*", "*ock_{}.w*"])
@pytest.mark.parametrize("argument", ["scheme", "skip"])
def test_work_grows_linearly_with_a_pattern_for_each_layer(form, argument):
    def calls(depth):
        layers = {f"block_{i}": nn.Linear(16, 16, device="meta") for i in range(depth)}
        model = nn.ModuleDict({"layers": nn.ModuleDict(layers)})
        patterns = dict.fromkeys(map(form.format, range(depth)), "fp8")
        fnmatch._compile_pattern.cache_clear()
        re.purge()
        with cProfile.Profile() as profile:
            quantize_transform(model, **{"scheme": "fp8", argument: patterns})
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(400) < 13 * calls(40)


def test_a_gate_is_left_alone_only_beside_experts():
    def mlp(*names):
        return nn.ModuleDict({name: nn.Linear(32, 32) for name in names})

    model = nn.ModuleDict({"dense": mlp("gate", "up"), "sparse": mlp("gate")})
    model["sparse"]["experts"] = nn.ModuleList([mlp("gate", "up")])
    assert quantize_model(model, "fp8").skipped == {"sparse.gate.weight": "router or gate"}
