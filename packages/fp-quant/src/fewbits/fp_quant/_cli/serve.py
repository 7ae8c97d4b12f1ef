"""fewbits-quant serve: transformers' server, with our loading and fast decoding."""

from __future__ import annotations

import argparse
import contextlib
import functools
import threading
from typing import Any

import torch
import transformers

try:
    import typer
    import uvicorn  # noqa: F401 (transformers would miss it only after its own long imports)
    from transformers.cli.serve import Serve
    from transformers.cli.serving.model_manager import ModelLoader
    from transformers.cli.serving.utils import parse_model_id
except ImportError as error:
    raise ImportError(f"{error}. Install fewbits-fp-quant[serve].") from error

from ..hf._loading import Source
from .generate import decoding

# The server's --log-level sets the level of this logger's parent.
_log = transformers.logging.get_logger("transformers.cli.fewbits")


def _generate_fast(model: Any, options: argparse.Namespace) -> None:
    """Fast decoding serves the threads that enter it, and the server starts its own."""
    generate, blocks = model.generate, contextlib.ExitStack()
    # Now, so that --activations fails at the start, and also reaches continuous batching.
    with decoding(model, options) as served:
        _log.info("Layers that fast decoding serves: %d", served)

    @functools.cache  # a thread stays in its block, since entering costs a trial of each layer
    def enter(_: threading.Thread) -> Any:
        return blocks.enter_context(decoding(model, options))

    @torch.inference_mode()
    def fast(*args: Any, **kwargs: Any) -> Any:
        served = enter(threading.current_thread())
        output = generate(*args, **kwargs)
        if served.reason and not options.exact:
            _log.warning_once("A request took a slower path: %s", served.reason)
        return output

    model.generate = fast


class Loader(ModelLoader):
    """The server pickles it into the model's own process, which thus imports our plug-in."""

    def __init__(self, settings: Any, options: argparse.Namespace) -> None:
        self.__dict__.update(vars(settings))
        self.options = options

    def source(self, model_id: str) -> Source | None:
        """None for what only transformers loads: revisions, GGUF files and bitsandbytes."""
        name, revision, gguf_file = parse_model_id(model_id)
        if revision not in (None, "main") or gguf_file or self.quantization:
            return None
        return Source(name, self.trust_remote_code, self.options.allow_pickle)

    def load_config(self, model_id: str) -> Any:
        self.source(model_id)  # so that a bad folder fails with our message, and at once
        return super().load_config(model_id)

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> Any:
        if source := self.source(model_id):
            model = source.load(None if self.dtype == "auto" else self.dtype)
            best = "cuda" if torch.cuda.is_available() else "cpu"
            model.to(best if self.device == "auto" else self.device)
            if self.attn_implementation:
                model.set_attn_implementation(self.attn_implementation)
            processor = self.load_processor(model_id)
        else:
            model, processor = super().load_model_and_processor(model_id, on_progress)
        if model.can_generate():
            _generate_fast(model, self.options)
        return model, processor


class _Server(Serve):
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        app = typer.Typer(add_completion=False)
        app.command()(super().__init__)  # whose parameters are the options, and which then serves
        typer.main.get_command(app).main(options.others, "fewbits-quant serve")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "force_model" and value is None:  # any client could then have any model loaded
            raise typer.BadParameter("the model to serve is missing.", param_hint="PATH")
        super().__setattr__(name, Loader(value, self.options) if name == "loader" else value)


def run(options: argparse.Namespace) -> None:
    """Ends with SystemExit."""
    try:
        _Server(options)
    except RuntimeError as error:  # from the model's process, which has logged the details
        raise ChildProcessError(error) from error
