"""A place to run, as data."""

import dataclasses
import difflib
from collections.abc import Collection


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    _: dataclasses.KW_ONLY
    primitives: Collection[str] | None = None


TARGETS = {name: Target(name) for name in ("export", "tpu", "cuda", "tosa")}


def resolve_target(target: str | Target) -> Target:
    """The built-in target of that name, or `target` itself."""
    if isinstance(target, Target):
        return target
    if target not in TARGETS:
        close = difflib.get_close_matches(str(target).lower(), TARGETS, n=1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"unknown target {target!r}: choose from {', '.join(TARGETS)}.{guess}")
    return TARGETS[target]
