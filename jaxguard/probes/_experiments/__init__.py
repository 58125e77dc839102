"""The experiments. Each gives a few words on what it tried, and its findings."""

from collections.abc import Callable, Mapping

from jaxguard._core.kinds import ProbeKind
from jaxguard.probes._experiments import (
    example_mixing,
    label_leak,
    not_learning,
    padding_leak,
    precision_loss,
    wrong_gradient,
)
from jaxguard.probes._findings import Measured
from jaxguard.probes._subject import Subject

EXPERIMENTS: Mapping[ProbeKind, Callable[[Subject], tuple[str, list[Measured]]]] = {
    ProbeKind.LABEL_LEAK: label_leak.run,
    ProbeKind.PADDING_LEAK: padding_leak.run,
    ProbeKind.EXAMPLE_MIXING: example_mixing.run,
    ProbeKind.WRONG_GRADIENT: wrong_gradient.run,
    ProbeKind.PRECISION_LOSS: precision_loss.run,
    ProbeKind.NOT_LEARNING: not_learning.run,
}
