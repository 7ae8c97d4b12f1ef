"""Records in an adapter's config how its base model was quantized, and checks that on loading."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from ..._io.folder import files
from ..._io.folder.manifest import METHOD
from ..._io.folder.writer import write_json
from ..._io.paths import replacing_file
from ..._validation import prefix_errors
from .._config import FewbitsConfig, config_of, schemes_of

CONFIG = "adapter_config.json"
# PEFT warns of a key that it does not know, which is all that can happen in a process without us.
NOTICE = "base_model_must_be_quantized_with_fewbits_to_"


def record_base(model: Any, folder: Path) -> None:
    """The record goes into auto_mapping, the one free-form field that PEFT keeps when it loads."""
    schemes, path = schemes_of(model.parameters()), folder / CONFIG
    if not (schemes and path.is_file()):
        return
    settings, names = files.read_json(path), sorted(set(map(str, schemes)))
    record = config_of(model, model.parameters()).to_dict() | {"schemes": names}
    settings["auto_mapping"] = (settings.get("auto_mapping") or {}) | {METHOD: record}
    if not getattr(getattr(model, "hf_quantizer", None), "pre_quantized", False):
        settings[NOTICE + "_and_".join(names)] = True
    with replacing_file(path) as temporary:
        write_json(temporary, settings)


def check_base(config: Any, model: Any) -> None:
    """Takes the record out of the config, since a later save may be on another base model."""
    mapping = getattr(config, "auto_mapping", None)
    if not (isinstance(mapping, dict) and METHOD in mapping):
        return
    record = mapping[METHOD]
    with prefix_errors(f"Cannot use the fewbits record in this {CONFIG}"):
        if not (isinstance(record, dict) and isinstance(record.get("schemes"), list)):
            raise ValueError("it is damaged")
        wanted = FewbitsConfig.from_dict(record)
    config.auto_mapping = {key: mapping[key] for key in mapping if key != METHOD} or None
    trained = set(map(str, record["schemes"]))
    present = set(map(str, schemes_of(model.parameters())))
    if not trained <= present:
        rounding = f", activations={wanted.activations!r}" if wanted.activations else ""
        warnings.warn(
            f"This adapter was trained on a base model quantized to {', '.join(sorted(trained))}, "
            f"but this one is {'in ' + ', '.join(sorted(present)) if present else 'not quantized'}"
            ", so its outputs will differ. Quantize it as for training, such as by loading with "
            f"quantization_config=FewbitsConfig({wanted.scheme!r}, skip={wanted.skip!r}, "
            f"scales={wanted.scales!r}{rounding}).",
            stacklevel=2,
        )


def silence_notice() -> None:
    """Hides PEFT's warning about our key. check_base warns only if the base model is wrong."""
    warnings.filterwarnings("ignore", rf"Unexpected keyword arguments \['{NOTICE}[^']*'\]")
