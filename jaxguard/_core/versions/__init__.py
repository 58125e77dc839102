"""All that jaxguard knows of JAX's internals, and of the differences between its versions.

What a new release of JAX breaks is mended here and nowhere else. `sizes` is imported by its own
name, because only the shape guards need it.
"""

from jaxguard._core.versions.compilers import *  # noqa: F403
from jaxguard._core.versions.frames import *  # noqa: F403
from jaxguard._core.versions.jaxprs import *  # noqa: F403
from jaxguard._core.versions.jits import *  # noqa: F403
from jaxguard._core.versions.libraries import *  # noqa: F403
from jaxguard._core.versions.traces import *  # noqa: F403
