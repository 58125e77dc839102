"""The experiments. Each gives a few words on what it tried, and its findings."""

from collections.abc import Callable, Mapping

from jaxguard._core.kinds import ProbeKind
from jaxguard.probes._experiments import not_learning
from jaxguard.probes._findings import Measured
from jaxguard.probes._subject import Subject

EXPERIMENTS: Mapping[ProbeKind, Callable[[Subject], tuple[str, list[Measured]]]] = {
    ProbeKind.NOT_LEARNING: not_learning.run,
}
