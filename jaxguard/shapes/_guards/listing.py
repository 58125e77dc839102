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
    """A condition, the line that needs it, and that need. It `is_exact` unless it asks for more."""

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
    own = [
        each for each in found if each.condition.names == (name,) and is_periodic(each.condition)
    ]
    # Limits keep their own lines, unless they leave one value. So do the paths of a branch.
    parts = [each for each in own if each.need.check or not each.need.is_branch]
    values = Admitted(name, tuple(part.condition for part in parts)).values()
    if values is None or len(values) > 1:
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


def _without_implied(
    names: Sequence[str], declared: Sequence[Condition], found: Sequence[Found]
) -> list[Found]:
    """A branch stays even so, since it is why the later guards may ask too much."""
    kept = list(found)
    for each in found:
        others = [other for other in kept if other is not each]
        is_related = any(set(o.condition.names) & set(each.condition.names) for o in others)
        if each.need.is_branch or not is_related:
            continue
        if Assumptions(names, [*declared, *(o.condition for o in others)]).proves(each.condition):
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
    if witness(names, [*broken, *after], 2):  # Otherwise later guards imply it.
        broken += after
    # A known check fails for one kind of reason, so that one sample tells as much as several.
    seeds, most_escapes = ((1,), 1) if need.check or need.is_required else ((None, 1), len(escapes))
    samples = [] if need.is_required else [witness(names, broken, 2, seed) for seed in seeds]
    escaping = filter(None, (witness(names, [*broken, escape], 2) for escape in escapes))
    samples += itertools.islice(escaping, most_escapes)
    yield from {tuple(sizes.values()): sizes for sizes in samples if sizes}.values()


def _is_refused(call: SymbolicCall, sizes: dict[str, int], found: Found) -> bool:
    error = call.refusal(sizes)
    if error is None:
        return False
    # A failure further down another branch does not show that this one is needed.
    return not found.need.is_branch or is_own_check(error)
