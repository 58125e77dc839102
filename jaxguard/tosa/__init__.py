"""Read, validate and write TOSA graphs, and lower JAX functions to them."""

import lazy_loader

# Only exporting needs JAX, which takes longer to import than a file to validate.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
