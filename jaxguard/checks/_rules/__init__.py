"""The built-in rules, by subject. Each rule's docstring becomes a section of the manual."""

from jaxguard.checks._rules import (  # noqa: F401
    compilation,
    dataflow,
    geometry,
    gradients,
    numerics,
    parallelism,
    randomness,
    unchecked,
)
