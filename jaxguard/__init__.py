"""Guarded gradients and trace-time checks for JAX.

The public names are listed in `__init__.pyi`, and load on first use. The pytest plugin and the
command import this package before the user's code has set JAX's environment variables, so
importing it must not import JAX.
"""

import lazy_loader

from jaxguard._core.plugin_noise import hide_missing_cuda_libraries as _hide_missing_cuda_libraries

_hide_missing_cuda_libraries()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
