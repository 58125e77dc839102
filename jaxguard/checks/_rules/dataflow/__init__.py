"""Rules about what goes into a step and affects nothing, or is computed and never comes out."""

from jaxguard.checks._rules.dataflow import discarded_result, unused_input  # noqa: F401
