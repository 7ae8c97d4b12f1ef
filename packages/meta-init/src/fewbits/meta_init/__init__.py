"""Build any model without memory, and get exactly the eager model back."""

from ._context import init_meta_context
from ._materialize.api import is_on_meta_device, materialize_module

__all__ = ["init_meta_context", "is_on_meta_device", "materialize_module"]
