"""Counts the architectures of transformers whose checkpoints load as with ``from_pretrained``."""

import argparse
import gc
import os
import tempfile
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # a few default configurations name a pretrained backbone

import torch
import transformers
from pretrained_comparison import problems_of
from small_architectures import MODEL_TYPES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=MODEL_TYPES)
    model_types = parser.parse_args().model_types
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    equal = different = 0
    for model_type in model_types:
        gc.collect()
        gc.freeze()  # or each collection would walk all the modules imported so far
        try:
            with tempfile.TemporaryDirectory() as folder:
                problems = problems_of(model_type, Path(folder))
        except Exception as error:
            print(f"{model_type}: left out, since transformers fails: {error!r:.100}", flush=True)
            continue
        print(f"{model_type}: {'; '.join(problems[:3]) or 'equal'}", flush=True)
        equal, different = equal + (not problems), different + bool(problems)
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{equal} equal, {different} different, {len(model_types) - equal - different} left out")


if __name__ == "__main__":
    main()
