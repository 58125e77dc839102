"""The built-in rules, by subject. Each rule's docstring is its section of docs/rules.md."""

from jaxguard.checks.rules import compilation, geometry, gradients, numerics, randomness, unchecked  # noqa: F401
