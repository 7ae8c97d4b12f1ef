"""transformers and PEFT. Importing this registers FewbitsConfig; it needs the ``hf`` extra."""

from ._config import FewbitsConfig
from ._decoding.context import fast_decoding
from ._loading import load_pretrained
from ._peft.adapters import merge_adapters
from ._quantizer import register
from ._saving import save_pretrained

__all__ = ["FewbitsConfig", "fast_decoding", "load_pretrained", "merge_adapters", "save_pretrained"]

register()
del register
