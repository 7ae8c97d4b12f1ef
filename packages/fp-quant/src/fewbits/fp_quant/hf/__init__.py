"""transformers and PEFT. Importing this registers FewbitsConfig; it needs the ``hf`` extra."""

from ._adapters import merge_adapters
from ._config import FewbitsConfig
from ._loading import load_pretrained
from ._quantizer import register
from ._saving import save_pretrained

__all__ = ["FewbitsConfig", "load_pretrained", "merge_adapters", "save_pretrained"]

register()
del register
