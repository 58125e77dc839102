"""Rules about a batch that is shared out over devices or microbatches."""

from jaxguard.checks._rules.parallelism import mean_of_means, replica_divergence  # noqa: F401
