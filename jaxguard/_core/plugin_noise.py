"""Keep JAX's start quiet on a machine that has the CUDA plugin only to compile with it.

The `cost` extra installs the plugin without CUDA's libraries. The plugin then logs a traceback
whenever JAX starts, before JAX goes on with the CPU. This module must not import JAX.
"""

import logging
from pathlib import Path

_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg")  # The second is WSL's.


def hide_missing_cuda_libraries() -> None:
    logging.getLogger("jax._src.xla_bridge").addFilter(_is_worth_showing)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """With a GPU in the machine, a missing library is news: it is why JAX does not use the GPU."""
    error = record.exc_info[1] if record.exc_info else None
    lacks_library = "xla_cuda" in str(record.args) and str(error).startswith("Unable to load")
    return not lacks_library or any(Path(file).exists() for file in _GPU_DEVICE_FILES)
