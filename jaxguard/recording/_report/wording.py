"""Keeping messages and printed reports short, however many tensors a run has."""

import collections
from collections.abc import Iterable

from jaxguard._core.findings import Finding

_MOST_OF_A_KIND = 10


def abridged(findings: Iterable[Finding]) -> tuple[list[Finding], str]:
    """The first findings of each kind, and the others in words: nothing if there are none."""
    shown, counts = [], collections.Counter[str]()
    for finding in findings:
        counts[finding.kind] += 1
        if counts[finding.kind] <= _MOST_OF_A_KIND:
            shown.append(finding)
    rest = [
        f"{n - _MOST_OF_A_KIND} more of the kind {kind}"
        for kind, n in counts.items()
        if n > _MOST_OF_A_KIND
    ]
    return shown, ", ".join(rest)
