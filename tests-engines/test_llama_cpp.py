"""llama.cpp's converter on our compressed-tensors folders, and its logits against ours."""

import multiprocessing
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor

import llama_cpp
import pytest
import torch
import transformers as hf

from fewbits.fp_quant import set_activations
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant.hf import load_pretrained

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs far away."
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": False}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
CONFIGS = {"llama": hf.LlamaConfig, "experts": lambda **sizes: hf.Qwen3MoeConfig(**sizes | EXPERTS)}


def run_script(script, *arguments):
    sys.argv, sys.path[0] = [script, *arguments], script.rpartition("/")[0]
    runpy.run_path(script, run_name="__main__")


@pytest.fixture(scope="module")
def to_gguf(llama_cpp_source):
    """One process for all conversions, since the converter brings its own gguf package."""
    script = str(llama_cpp_source / "convert_hf_to_gguf.py")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        yield lambda *arguments: worker.submit(run_script, script, *map(str, arguments)).result()


@pytest.fixture(scope="module")
def tokenizer():
    """The converter takes only tokenizers that it knows."""
    return hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def plain(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("plain")
    for name, config in CONFIGS.items():
        torch.manual_seed(0)
        settings = config(**SIZES, vocab_size=len(tokenizer), initializer_range=0.06)
        hf.AutoModelForCausalLM.from_config(settings).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    # Calibrated on TEXT itself, a tiny model would have almost no error to compare with.
    (folder / "text").write_text(" ".join(map(str, range(400))))
    return folder


def export(plain, kind, options, out):
    options = options.replace("TEXT", str(plain / "text")).split()
    arguments = str(plain / kind), str(out), "--format=compressed-tensors", "--quiet"
    assert main(["convert", *arguments, *options]) == 0


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", "--scheme=nvfp4"),
        ("llama", "--scheme=nvfp4 --activations=nvfp4 --calibrate=TEXT --windows=1"),
        ("llama", "--scheme=nvfp4 --scheme=lm_head=nvfp4"),
        ("llama", "--scheme=nvfp4 --scheme=mlp=fp8"),
        ("llama", "--scheme=nvfp4 --scheme=self_attn=fp8"),
        ("llama", "--scheme=fp8"),
        ("llama", "--scheme=fp8 --activations=fp8"),
        ("llama", "--scheme=fp8-tensor"),
        ("llama", "--scheme=fp8-block --activations=fp8-block"),
        ("experts", "--scheme=nvfp4"),
        ("experts", "--scheme=fp8 --activations=fp8"),
    ],
)
@torch.no_grad()
def test_it_gives_our_logits(kind, options, plain, tokenizer, to_gguf, tmp_path):
    export(plain, kind, options, tmp_path / "out")
    to_gguf(tmp_path / "out", "--outfile", tmp_path / "out.gguf")
    tokens = tokenizer(TEXT).input_ids
    settings = {"logits_all": True, "n_ctx": 64, "n_threads": 1, "n_threads_batch": 1}
    engine = llama_cpp.Llama(str(tmp_path / "out.gguf"), verbose=False, **settings)
    engine.eval(tokens)
    theirs = torch.from_numpy(engine.scores[: len(tokens)])
    # On a CPU, llama.cpp rounds activations in its own way, whatever the folder says.
    ours = set_activations(load_pretrained(tmp_path / "out"), None)(torch.tensor([tokens])).logits[
        0
    ]
    original = load_pretrained(plain / kind)(torch.tensor([tokens])).logits[0]
    # At every token, it is far closer to our quantized model than that is to the original.
    assert ((theirs - ours).norm(dim=1) / (original - ours).norm(dim=1)).max() < 0.25


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp6", "mxfp8"])
def test_it_refuses_the_other_schemes(scheme, plain, to_gguf, tmp_path):
    export(plain, "llama", f"--scheme={scheme}", tmp_path / "out")
    with pytest.raises(NotImplementedError, match="not yet supported"):
        to_gguf(tmp_path / "out", "--outfile", tmp_path / "out.gguf")
    export(plain, "llama", f"--scheme=nvfp4 --scheme=mlp={scheme}", tmp_path / "mixed")
    with pytest.raises(ValueError, match=r"incompatible shapes|requires a block layout"):
        to_gguf(tmp_path / "mixed", "--outfile", tmp_path / "mixed.gguf")
