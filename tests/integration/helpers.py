import importlib
import os
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module(name)


def python(*arguments):
    """The arguments of `subprocess.Popen` for a Python that has only CPU devices."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return {"args": [sys.executable, *map(str, arguments)], "env": environment}
