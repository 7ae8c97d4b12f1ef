"""Compares a checkpoint's load with ``from_pretrained``. The tests and the sweep share it."""

import copy
import warnings
from unittest import mock

import torch
import transformers
from small_architectures import CONFIG_MAPPING, skeleton
from transformers.conversion_mapping import get_model_conversion_mapping

from fewbits.meta_init import init_meta_context, materialize_module

_TASKS = """ImageTextToText CausalLM Seq2SeqLM SpeechSeq2Seq MaskedLM ObjectDetection
    ImageClassification CTC"""
_HEADS = [getattr(transformers, f"AutoModelFor{task}") for task in _TASKS.split()]


def with_head(model_type):
    """The class that most of this type's checkpoints on the hub come from."""
    config_class = CONFIG_MAPPING[model_type]
    return next((it for it in _HEADS if config_class in it._model_mapping), transformers.AutoModel)


def small_model(model_type, auto_class):
    """A model with other values in each tensor, and its configuration. Faster than initialising."""
    model, config = skeleton(model_type, auto_class, most_parameters=150_000_000)
    ties = model.all_tied_weights_keys
    model.to_empty(device="cpu")
    noise = torch.randn(100_003, generator=torch.Generator().manual_seed(0))
    for at, (name, tensor) in enumerate(model.state_dict().items()):
        if name not in ties:
            values = noise.roll(at * 997) if tensor.is_floating_point() else torch.arange(7)
            for part in tensor.view(-1).split(len(values)):
                part.copy_(values[: len(part)])
    model.tie_weights()
    return model, config


def problems_of(model_type, folder):
    """Saves a model with its usual head, in the hub's layout, and loads it.

    If transformers converts its tensors, the head is also dropped and added, as is a prefix then.
    """
    head, base = with_head(model_type), transformers.AutoModel
    model, config = small_model(model_type, head)
    _save(model, folder / "head")
    cases = [(head, "head")]
    if head is not base and get_model_conversion_mapping(model, add_legacy=False):
        cases.append((base, "head"))
        if model.base_model is not model and hasattr(model.base_model, "save_pretrained"):
            _save(model.base_model, folder / "base")
            cases.append((head, "base"))
    del model
    return [
        f"{auto_class.__name__} from the {name} model: {problem}"
        for auto_class, name in cases
        for problem in differences_from_pretrained(auto_class, config, folder / name)
    ]


def _save(model, folder):
    with mock.patch.object(model.config.__class__, "validate"):  # a shrunken one may not pass
        model.save_pretrained(folder)


def _ties(state):
    first = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in state.items()}


def differences_from_pretrained(auto_class, config, checkpoint, **options):
    """In values, dtypes and ties, and in whether there was anything to warn of."""
    expected, info = auto_class.from_pretrained(
        checkpoint, config=copy.deepcopy(config), output_loading_info=True, **options
    )
    with init_meta_context():
        model = auto_class.from_config(copy.deepcopy(config), **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            materialize_module(model, checkpoint=checkpoint)
        except Exception as error:  # the caller takes an exception as transformers' own
            return [f"{error!r}, where from_pretrained lacks {len(info['missing_keys'])} tensors"]
    report = " ".join(str(it.message) for it in caught if "materialize_module" in str(it.message))
    state, wanted = model.state_dict(keep_vars=True), expected.state_dict(keep_vars=True)
    problems = [
        f"{name}: other values"
        for name, tensor in wanted.items()
        if name not in info["missing_keys"]
        and not (tensor.dtype == state[name].dtype and torch.equal(tensor, state[name]))
    ]
    if _ties(state) != _ties(wanted):
        problems.append("other ties")
    for keys, note in ("missing_keys", "so initialised"), ("unexpected_keys", "not in the module"):
        if bool(info[keys]) != (note in report):
            problems.append(f"the {keys} are {sorted(info[keys])[:3]}, but we say {report!r:.200}")
    return problems
