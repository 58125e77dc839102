"""The built-in rules, by subject. Each rule's docstring is its section of docs/rules.md."""

from jaxguard.checks.rules import (  # noqa: F401
    compilation,
    dataflow,
    geometry,
    gradients,
    numerics,
    parallelism,
    randomness,
    unchecked,
)
