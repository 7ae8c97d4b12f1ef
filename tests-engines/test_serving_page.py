"""Runs the commands of docs/serving.md in order, as a user's shell would."""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import transformers as hf

PAGE = Path(__file__).parents[1] / "docs" / "serving.md"
BLOCKS = re.findall(r"```sh\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
# The session has installed what these do.
SETUP = "pip install", "git clone"
STEPS = "smol --format", "quant serve", "curl", "py smol ", "llama_cpp.", "ollama", "vllm", "w8a8"
ANSWER = "The capital of France is Paris."


def block(words):
    (found,) = (each for each in BLOCKS if words in each)
    return found


def test_every_block_is_run_here():
    assert [each for each in BLOCKS if not each.startswith(SETUP)] == list(map(block, STEPS))


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """Starts commands in a folder that has "smol" in it."""
    folder = tmp_path_factory.mktemp("user")
    python = shlex.quote(sys.executable)
    aliases = (
        f'python() {{ {python} "$@"; }}; fewbits-quant() {{ python -m fewbits.fp_quant "$@"; }}'
    )

    @contextlib.contextmanager
    def start(commands, **variables):
        options = {"cwd": folder, "text": True, "start_new_session": True}
        options |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        options |= {"stderr": subprocess.STDOUT, "env": os.environ | variables}
        with subprocess.Popen(["bash", "-ec", f"{aliases}\n{commands}"], **options) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, 9)

    def run(commands, **variables):
        with start(commands, **variables) as process:
            output = process.stdout.read()
            assert process.wait() == 0, output
        return output

    run.start, run.folder = start, folder
    assert "warning" not in run(block("smol --format"))
    return run


def wait_for(pattern, process):
    log = ""
    while not (found := re.search(pattern, log)):
        log += (line := process.stdout.readline())
        assert line, log
    return found


def test_our_server_answers(shell):
    with shell.start(block("quant serve").replace("8000", "0")) as server:
        port = wait_for(r"running on http://\S+:(\d+)", server)[1]
        assert ANSWER in shell(block("curl").replace("8000", port), no_proxy="localhost")


@pytest.fixture(scope="module")
def converting(shell, llama_cpp_source):
    (shell.folder / "llama.cpp").symlink_to(llama_cpp_source)
    return shell


def test_llama_cpp_answers(converting):
    converting(block("py smol "))
    assert (converting.folder / "smol.gguf").stat().st_size < 125e6
    assert ANSWER in converting(block("llama_cpp."))


@pytest.mark.skipif(not shutil.which("ollama"), reason="ollama is not on the PATH")
def test_ollama_answers(converting):
    with socket.create_server(("127.0.0.1", 0)) as free:
        own = {"OLLAMA_HOST": f"127.0.0.1:{free.getsockname()[1]}", "OLLAMA_NO_CLOUD": "1"}
    own |= {"HOME": str(converting.folder), "OLLAMA_MODELS": str(converting.folder / "models")}
    with converting.start("ollama serve", **own) as server:
        wait_for("Listening on", server)
        assert "Paris" in converting(block("ollama"), **own)


def test_vllms_model_answers(shell, vllm):
    _, _, name, *_ = shlex.split(block("vllm"))
    tokenizer = hf.AutoTokenizer.from_pretrained(shell.folder / name)
    chat = json.loads(shlex.split(block("curl"))[-1])["messages"]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    tokens = prompt + tokenizer(ANSWER).input_ids
    likeliest = vllm("next_tokens", shell.folder / name, tokens)
    assert tokenizer.decode(likeliest[len(prompt) - 1 : -1]) == ANSWER


def test_vllm_quantizes_the_activations_that_were_asked_for(shell, vllm):
    (shell.folder / "text.txt").write_text(topics["types"][:2000], "utf-8")
    assert "vLLM" not in shell(block("w8a8"))
    assert vllm("kinds_of_layer", shell.folder / "smol-w8a8") == {"W8A8Fp8"}
    assert vllm("kinds_of_layer", shell.folder / "smol-w4a4") == {"W4A4Fp4"}
