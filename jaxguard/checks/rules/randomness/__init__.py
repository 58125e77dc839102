"""Rules about random keys."""

from jaxguard.checks.rules.randomness import key_reuse  # noqa: F401
