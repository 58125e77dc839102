"""Rules about random keys."""

from jaxguard.checks._rules.randomness import key_reuse  # noqa: F401
