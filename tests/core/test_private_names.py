"""What a new release of JAX may break is to be found in one package."""

import re
from pathlib import Path

import jaxguard

PACKAGE = Path(jaxguard.__file__).parent
PRIVATE = re.compile(
    r"jax\._src|(from|import) jaxlib|\.source_info\b|func_src_info|call_hi_primitive"
    r"|\b(traced|lowered|compiled|jitted|fn|eqn|aval|tracer)\._[a-z]"
)


def test_private_names_of_jax_stand_in_versions_alone():
    files = [file for file in PACKAGE.rglob("*.py") if PRIVATE.search(file.read_text())]
    elsewhere = {file.name for file in files if file.parent != PACKAGE / "_core" / "versions"}
    # It names one of JAX's loggers, at a time when JAX must not be imported yet.
    assert elsewhere == {"plugin_noise.py"}
