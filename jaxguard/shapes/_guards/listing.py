"""From the conditions that a search found to the guards that are listed."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jaxguard._core.findings import Source
from jaxguard.shapes._domain import Guard
from jaxguard.shapes._guards.attempts import SymbolicCall, is_own_check
from jaxguard.shapes._guards.questions import Need
from jaxguard.shapes._sizes.assumptions import Assumptions
from jaxguard.shapes._sizes.conditions import Condition
from jaxguard.shapes._sizes.periods import Admitted, is_periodic, is_remainder
from jaxguard.shapes._sizes.witnesses import witness


@dataclasses.dataclass(frozen=True)
class Found:
    """A condition that the search assumed.

    Attributes:
        condition: In the user's names.
        source: The line that needs it.
        need: What that line asked for.
        is_exact: False if the condition is stricter than the need.
    """

    condition: Condition
    source: Source | None
    need: Need
    is_exact: bool


def listed_guards(
    call: SymbolicCall, names: Sequence[str], declared: Sequence[Condition], found: Sequence[Found]
) -> list[Guard]:
    """Guards that admit the same sizes as all of `found`, and say whether they ask too much."""
    for name in names:
        found = _merged(name, found)
    found = _without_implied(names, declared, found)
    conditions = [each.condition for each in found]
    guards = []
    for place, each in enumerate(found):
        before, after = [*declared, *conditions[:place]], conditions[place + 1 :]
        samples = _breaking_sizes(names, before, each, after)
        is_stricter = not all(_is_refused(call, sizes, each) for sizes in samples)
        guards.append(Guard(str(each.condition), each.source, is_stricter))
    return guards


def _merged(name: str, found: Sequence[Found]) -> Sequence[Found]:
    """The levels of a U-Net need `h % 8 <= 3`, `h % 4 <= 1` and `h % 2 == 0`: one guard says so."""
    parts = [each for each in found if _can_merge(name, each)]
    values = Admitted(name, tuple(part.condition for part in parts)).values()
    may_leave_several_values = values is None or len(values) > 1
    if may_leave_several_values:
        # Then limits such as `h >= 8` keep their own lines, and so do plain remainders.
        parts = [part for part in parts if part.condition.left.lone_factor != name]
        if all(is_remainder(part.condition) for part in parts):
            return found
    forms = Admitted(name).plain_forms(*(part.condition for part in parts))
    if forms is None or len(parts) < 2:
        return found
    first = parts[0]
    need = dataclasses.replace(
        first.need,
        is_required=all(part.need.is_required for part in parts),
        escapes=[escape for part in parts for escape in part.need.escapes],
    )
    is_exact = all(part.is_exact for part in parts)
    place = found.index(first)
    whole = [Found(form, first.source, need, is_exact) for form in forms]
    return [*found[:place], *whole, *(each for each in found[place:] if each not in parts)]


def _can_merge(name: str, found: Found) -> bool:
    """Whether it is about `name` alone. The path of a branch keeps its own line."""
    if found.condition.names != (name,) or not is_periodic(found.condition):
        return False
    return bool(found.need.check) or not found.need.is_branch


def _without_implied(
    names: Sequence[str], declared: Sequence[Condition], found: Sequence[Found]
) -> list[Found]:
    """The conditions that do not follow from the others."""
    kept = list(found)
    for each in found:
        if each.need.is_branch:  # It stays, since it is why the later guards may ask too much.
            continue
        others = [other for other in kept if other is not each]
        conditions = [other.condition for other in others]
        if all(set(condition.names).isdisjoint(each.condition.names) for condition in conditions):
            continue
        if Assumptions(names, [*declared, *conditions]).proves(each.condition):
            kept = others
    return kept


def _breaking_sizes(
    names: Sequence[str], before: list[Condition], found: Found, after: list[Condition]
) -> Iterator[dict[str, int]]:
    """Sizes of 2 or more that break only this guard, and with which the function might work."""
    need, broken = found.need, [*before, found.condition.negated()]
    # A size that escapes the last of several checks has no later one to fail.
    escapes = [escape for escape in dict.fromkeys(reversed(need.escapes)) if escape.names]
    if not found.is_exact:
        escapes.insert(0, need.condition)
    if need.is_required and not escapes:
        return
    if witness(names, [*broken, *after], lowest=2):  # Otherwise later guards imply it.
        broken += after

    # A known check fails for one kind of reason, so that one sample tells as much as several.
    seeds: tuple[int | None, ...]
    if need.is_required:
        seeds, most_escapes = (), 1
    elif need.check:
        seeds, most_escapes = (1,), 1
    else:
        seeds, most_escapes = (None, 1), len(escapes)
    samples = [witness(names, broken, lowest=2, seed=seed) for seed in seeds]
    escaping = (witness(names, [*broken, escape], lowest=2) for escape in escapes)
    samples += itertools.islice(filter(None, escaping), most_escapes)
    distinct = {tuple(sizes.values()): sizes for sizes in samples if sizes}
    yield from distinct.values()


def _is_refused(call: SymbolicCall, sizes: dict[str, int], found: Found) -> bool:
    error = call.refusal(sizes)
    if error is None:
        return False
    # A failure further down another branch does not show that this one is needed.
    return not found.need.is_branch or is_own_check(error)
