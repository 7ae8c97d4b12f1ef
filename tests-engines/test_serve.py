"""fewbits-quant serve, as a process of its own on a loopback port, with the openai client."""

import contextlib
import ipaddress
import os
import queue
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch
from tiny_models import CHAT_TEMPLATE, quantized, saved, tokenizer
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.utils import GenerateRunner
from transformers.models.llama.modeling_llama import LlamaMLP

from fewbits.fp_quant._cli.arguments import parse
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant._cli.serve import Loader
from fewbits.fp_quant.hf import load_pretrained

COMMAND = sys.executable, "-m", "fewbits.fp_quant", "serve"
QUESTIONS = ["Why?", "Who is it?", "Tell me more.", "12 + 30", "Hello", "What now?"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    saved("llama", folder / "plain", initializer_range=0.3, eos_token_id=None)
    (folder / "plain" / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    for format in "fewbits", "compressed-tensors":
        out = str(folder / format)
        assert main(["convert", str(folder / "plain"), out, f"--format={format}", "--quiet"]) == 0
    return folder


@contextlib.contextmanager
def serving(folder, *arguments):
    """Yields the process, once it listens on a port that the system chose, and a client."""
    command = [*COMMAND, "--port", "0", *arguments]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"running on (http://\S+:\d+)", log)):
                log += (line := process.stderr.readline())
                assert line, log
            process.startup_log = log
            direct = openai.DefaultHttpxClient(trust_env=False)
            url = found[1] + "/v1"
            yield process, openai.OpenAI(base_url=url, api_key="-", http_client=direct, timeout=120)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "fewbits", "--exact") as both:
        yield both


def expected(folder, question):
    tokens = tokenizer()(f"user:{question}\nassistant:", return_tensors="pt").input_ids
    output = load_pretrained(folder).generate(tokens, max_new_tokens=12, do_sample=False)
    return tokenizer().decode(output[0, tokens.shape[1] :], skip_special_tokens=True)


def ask(client, question, model="fewbits", stream=False):
    messages = [{"role": "user", "content": question}]
    answer = client.chat.completions.create(
        model=model, messages=messages, max_tokens=12, temperature=0, stream=stream
    )
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer if chunk.choices)
    return answer.choices[0].message.content


@pytest.mark.parametrize("stream", [False, True])
def test_concurrent_requests_get_the_answers_of_generate(server, folder, stream):
    with ThreadPoolExecutor(len(QUESTIONS)) as pool:
        answers = list(pool.map(lambda text: ask(server[1], text, stream=stream), QUESTIONS))
    assert answers == [expected(folder / "fewbits", question) for question in QUESTIONS]
    assert len(set(answers)) == len(QUESTIONS)


def test_it_listens_on_loopback_only(server):
    sockets = psutil.Process(server[0].pid).net_connections()
    listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert listening
    assert all(ipaddress.ip_address(address).is_loopback for address in listening)


def test_it_serves_only_its_model_and_survives_bad_requests(server, folder):
    client = server[1]
    assert [model.id for model in client.models.list()] == ["fewbits"]
    with pytest.raises(openai.BadRequestError):
        ask(client, "Why?", model="plain")
    with pytest.raises(openai.BadRequestError):
        ask(client, "Why? " * 20)
    assert ask(client, "Why?") == expected(folder / "fewbits", "Why?")


def test_another_layout_decodes_fast_and_ctrl_c_ends_every_process(folder):
    name = "compressed-tensors"
    with serving(folder, "--dtype", "float32", name) as (process, client):
        assert ask(client, "Why?", name) == expected(folder / name, "Why?")
        children = psutil.Process(process.pid).children()
        os.kill(process.pid, signal.SIGINT)
        log = process.communicate(timeout=60)[1]
    assert process.returncode in (0, 130)
    assert "fast decoding serves: 1" in process.startup_log
    assert "slower path" not in log
    assert "Traceback" not in log
    alive = psutil.wait_procs(children, timeout=10)[1]
    assert children
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


def test_a_damaged_tensor_stops_the_server_with_its_name(folder, capfd):
    assert main(["convert", str(folder / "plain"), str(folder / "damaged"), "--quiet"]) == 0
    shard = folder / "damaged" / "model.safetensors"
    data = shard.read_bytes()
    shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert main(["serve", str(folder / "damaged"), "--port=0"]) == 1
    assert re.search(r"fewbits-quant: error: .*damaged.*checksum of 'model", capfd.readouterr().err)


def test_the_servers_own_thread_takes_the_fast_path(folder):
    def slow_calls(loader):
        model, processor = loader.load_model_and_processor(str(folder / "fewbits"))
        results, calls = queue.Queue(), []

        def watch(frame, event, _):
            calls.append(event == "call" and frame.f_code is LlamaMLP.forward.__code__)

        threading.setprofile(watch)  # a hook on the module would turn the fast path off
        try:
            runner = GenerateRunner(model, processor, lambda *sent: results.put(sent[2][0][1]))
        finally:
            threading.setprofile(None)
        for request in range(2):  # the first also tries each layer
            calls.clear()
            runner.generate(
                request, {"input_ids": torch.tensor([[5, 6]])}, {"max_new_tokens": 12}, False
            )
            assert len(results.get(timeout=60)) == 12
        return sum(calls)

    assert slow_calls(ModelLoader("cpu")) == 12
    assert slow_calls(Loader(ModelLoader("cpu"), parse(["serve", "--exact"]))) == 1  # the prompt
    assert slow_calls(Loader(ModelLoader("cpu"), parse(["serve"]))) == 0


def test_activations_are_set_before_the_first_request(folder):
    loader = Loader(ModelLoader("cpu"), parse(["serve", "--activations=int8"]))
    model, _ = loader.load_model_and_processor(str(folder / "fewbits"))
    assert {weight.activations for weight in quantized(model).values()} == {"int8"}
    with pytest.raises(ValueError, match="quantized"):
        loader.load_model_and_processor(str(folder / "plain"))


def test_continuous_batching_gives_the_same_answers(folder):
    options = "--continuous-batching", "--cb-num-blocks=32", "--cb-max-batch-tokens=64"
    with serving(folder, "fewbits", *options) as (_, client), ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda text: ask(client, text), QUESTIONS))
    assert answers == [expected(folder / "fewbits", question) for question in QUESTIONS]


@pytest.mark.parametrize(
    "arguments", [[], ["fewbits", "--no-such-option"], ["fewbits", "--port=x"]]
)
def test_bad_arguments_exit_with_2(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", *arguments])


def test_a_missing_folder_is_named(tmp_path, capsys):
    assert main(["serve", str(tmp_path / "none"), "--port=0"]) == 1
    assert "There is no folder" in capsys.readouterr().err
