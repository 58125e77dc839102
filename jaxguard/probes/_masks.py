"""The masks that a step derives from its data, such as `tokens != 0` and `arange(n) < lengths`."""

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.data import losses
from jaxguard.probes._lockstep import Lockstep, as_in_the_first
from jaxguard.probes._subject import Subject


def derived_masks(subject: Subject) -> list[Value]:
    """The comparisons of what has been through no layer."""
    casts = [cast for cast in subject.graph.values(ops.CAST) if cast.dtype == bool]
    tests = [*subject.graph.values(*ops.COMPARISONS), *casts]
    return [x for x in tests if x not in subject.activations and not losses.is_one_hot(x)]


def hold_masks(subject: Subject, lockstep: Lockstep) -> None:
    """Give all runs the masks of the first, so that changing a token changes only its content."""
    for mask in derived_masks(subject):
        lockstep.edit_results(mask, as_in_the_first)
