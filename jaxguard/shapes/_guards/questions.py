"""The comparisons of sizes that a trace made and that JAX could not prove.

JAX answers `False` to an equality that it cannot prove, which is called a denial here, and raises
on such an inequality. `Questions` is called at both, through `overhearing_sizes`. It gives the
answer where the assumptions prove one. Otherwise it records the comparison and who made it.
"""

import collections
import contextlib
import dataclasses
import functools
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jaxguard._core.files import is_jax_file
from jaxguard._core.findings import Source
from jaxguard._core.meta import Size
from jaxguard._core.versions.sizes import overhearing_sizes
from jaxguard.shapes._guards.frames import (
    Site,
    callers,
    compared_alongside,
    has_raised,
    is_size_aware,
    numbers_in_sets,
    user_line,
)
from jaxguard.shapes._guards.remedies import Remedy, remedy
from jaxguard.shapes._sizes.assumptions import Assumptions
from jaxguard.shapes._sizes.conditions import Condition
from jaxguard.shapes._sizes.polynomials import ZERO, Polynomial

Asker: TypeAlias = Literal["jax", "branch", "set", "divisor"]

_ONE = Polynomial.of(1)
_REMEMBERED = 48
_REMEMBERED_SIZES = 512
_MOST_GRANTS = 200


@dataclasses.dataclass(frozen=True)
class Question:
    """An equality in the user's names.

    Attributes:
        equality: What was asked.
        source: The user's line that was running.
        asker: `jax` for JAX's own code. `branch` for other code, whose trace then holds only where
            the equality is false. `divisor` for a division, which needs its divisor not to be zero.
            `set` where a set or a cache outside JAX met both sizes, which may or may not matter.
        site: Where a branch asked.
    """

    equality: Condition
    source: Source | None
    asker: Asker
    site: Site = ()


@dataclasses.dataclass(frozen=True)
class Need:
    """A condition that may get a trace past a line.

    Attributes:
        condition: In the user's names.
        is_required: Whether the line is known to fail without it, unless by one of the `escapes`.
        escapes: What else might get past the line, such as a size of 1, which broadcasts.
        is_branch: Whether code outside JAX may have chosen a path by it.
        check: The comparison that asks for it, and the answer that it wants.
    """

    condition: Condition
    is_required: bool = False
    escapes: Sequence[Condition] = ()
    is_branch: bool = False
    check: tuple[Site, bool] | None = None


class Granted(NamedTuple):
    """A need that was met while the trace ran."""

    need: Need
    remedy: Remedy
    source: Source | None


class Undecided(NamedTuple):
    """An inequality in the user's names, and its site if JAX asked it."""

    inequality: Condition
    site: Site | None


class _Denial(NamedTuple):
    """An equality that got `False`: its sides in the symbols, and the frames that asked."""

    left: Polynomial
    right: Polynomial
    frames: list[FrameType]
    site: Site


class Questions:
    """Collects the unproved comparisons of the trace that runs within `overhearing`.

    A U-Net fails one check for each level and axis, and a trace for each would be slow. So the
    `checks` that have failed before get the answer that they want, and the trace goes on.

    Attributes:
        granted: What was assumed for that, in order.
        assumed: All that is assumed by now.
        undecided: The last inequality that got no answer.
    """

    def __init__(self, assumed: Assumptions, checks: Mapping[Site, bool] | None = None) -> None:
        self.granted: list[Granted] = []
        self.assumed = self._traced_with = assumed
        self.undecided: Undecided | None = None
        self._scope, self._checks = assumed.scope, checks or {}
        self._asked: dict[tuple[Polynomial, Polynomial, Source | None, Asker], Site] = {}
        self._denials: collections.deque[_Denial] = collections.deque(maxlen=_REMEMBERED)
        self._equal: dict[tuple[Polynomial, Polynomial], bool] = {}
        self._read: dict[int, tuple[Size, Polynomial]] = {}
        self._hashed: collections.deque[Size] = collections.deque(maxlen=_REMEMBERED_SIZES)
        self._last_hashed: Polynomial | None = None
        self._is_paused = False

    def overhearing(self) -> contextlib.AbstractContextManager[None]:
        return overhearing_sizes(self)

    def open(self, *askers: Asker) -> list[Question]:
        """The equalities from these askers that some admitted sizes still meet, the latest first.

        Of JAX's own, only those are kept that ask whether a size is zero.
        """
        return [
            Question(self._equality(left, right), source, asker, site)
            for (left, right, source, asker), site in reversed(self._asked.items())
            if asker in askers and self._may_be_equal(left, right)
        ]

    def sizes(self) -> list[Polynomial]:
        """The sizes of the latest arrays, in the user's names, the latest first."""
        heard = dict.fromkeys(map(self._polynomial, reversed(self._hashed)))
        return list(map(self._traced_with.in_user_names, heard))

    def latest(self, message: str) -> list[Condition]:
        """The last few denied equalities whose names all occur in an error's message.

        JAX also asks of nearly every size whether it is 1 or 0, and its caches compare sizes that
        have nothing to do with each other.
        """
        words, equalities = set(re.findall(r"\w+", message)), []
        for left, right, frames, _ in self._open_denials():
            is_routine = right in (ZERO, _ONE) and is_jax_file(frames[0].f_code.co_filename)
            if not is_routine and words.issuperset(left.names + right.names):
                equalities.append(self._equality(left, right))
        return list(dict.fromkeys(equalities))

    def failed_check(self) -> Need | None:
        """The last open question, if a function that asked it went on to raise."""
        denial = next(self._open_denials(), None)
        if denial is None:
            return None
        is_jaxs = is_size_aware(denial.frames[0])
        for depth, frame in enumerate(denial.frames, 1):
            if is_jaxs and not is_size_aware(frame):
                break  # JAX did without, and the caller raised for a reason of its own.
            if has_raised(frame.f_code, frame.f_lasti):
                return self._demand(denial, depth, is_required=True)
        return None

    def on_unproved(self, size: Size, other: Any, caller: FrameType) -> bool:
        """The answer to `size == other`, which JAX could not prove."""
        if not self._are_sizes(size, other):
            return False
        left, right = self._polynomial(size), self._polynomial(other)
        if self._are_equal(left, right):
            return True
        denial = _Denial(left, right, *callers(caller))
        if self._grant_equality(denial):
            return True
        if is_size_aware(caller):
            if right == ZERO:
                self._note(left, right, caller, "jax")
        elif self._differ_anyway(compared_alongside(caller, size)):
            return False
        else:
            self._note(left, right, caller, "branch")
        self._denials.append(denial)
        return False

    def on_undecided(
        self, size: Size, relation: str, other: Size, caller: FrameType
    ) -> bool | None:
        """The answer to an inequality that JAX could not decide, or `None` to let it raise."""
        if not self._are_sizes(size, other):
            return None
        asked = Condition(self._polynomial(size), relation, self._polynomial(other))
        asked = asked.map(self._traced_with.in_user_names)
        sides = {True: asked, False: asked.negated()}
        with self._paused():
            for answer, side in sides.items():
                if self.assumed.proves(side):
                    return answer
        # Outside JAX it may be a branch or the end of a loop, which wants either answer.
        site = callers(caller)[1] if is_size_aware(caller) else None
        if site and site in self._checks:
            answer = self._checks[site]
            if self._grant(Need(sides[answer], check=(site, answer)), caller):
                return answer
        self.undecided = Undecided(asked, site)
        return None

    def on_hash(self, size: Size, caller: FrameType) -> None:
        """A set or a dict finds sizes unequal by their hashes, without asking."""
        if not self._is_ours(size):
            return
        self._hashed.append(size)  # JAX hashes the type of each array.
        if is_size_aware(caller):
            return
        hashed = self._polynomial(size)
        for number in numbers_in_sets(caller):
            self._note(hashed, Polynomial.of(number), caller, "branch")
        if self._last_hashed is not None and self._last_hashed != hashed:
            self._note(self._last_hashed, hashed, caller, "set")
        self._last_hashed = hashed

    def on_divisor(self, size: Size, caller: FrameType) -> None:
        """A division by a symbolic size passes even if that may be zero, where numbers raise."""
        if self._is_ours(size):
            self._note(self._polynomial(size), ZERO, caller, "divisor")

    def _are_equal(self, left: Polynomial, right: Polynomial) -> bool:
        """Whether they agree at all admitted sizes. JAX only compares how they are written."""
        if (left, right) not in self._equal:
            with self._paused():
                self._equal[left, right] = self.assumed.proves(self._equality(left, right))
        return self._equal[left, right]

    def _may_be_equal(self, left: Polynomial, right: Polynomial) -> bool:
        with self._paused():
            return not self.assumed.proves(self._equality(left, right).negated())

    def _differ_anyway(self, pairs: Sequence[tuple[Any, Any]]) -> bool:
        """Whether two shapes differ in their rank, or in an axis at any size."""
        for left, right in pairs:
            if left is None or right is None:  # One shape has ended.
                return (left is None) != (right is None)
            if not self._is_size(left) or not self._is_size(right):
                continue
            if not self._may_be_equal(self._polynomial(left), self._polynomial(right)):
                return True
        return False

    def _open_denials(self) -> Iterator[_Denial]:
        return (d for d in reversed(self._denials) if self._may_be_equal(d.left, d.right))

    def _grant_equality(self, denial: _Denial) -> bool:
        """Assume the equality, if it is asked by a check that an earlier trace failed."""
        # The same comparison often asks first whether a size is 1, which no one demands.
        if denial.right == _ONE:
            return False
        for site in self._checks:
            if denial.site[: len(site)] == site:
                # JAX's checks always raise. Another's may also depend on more than sizes.
                is_required = is_size_aware(denial.frames[len(site) - 1])
                need = self._demand(denial, len(site), is_required=is_required)
                return self._grant(need, denial.frames[0])
        return False

    def _grant(self, need: Need, caller: FrameType) -> bool:
        if len(self.granted) == _MOST_GRANTS:
            return False
        with self._paused():
            found = remedy(need.condition, self.assumed)
            if found is None:
                return False
            self.assumed = self.assumed.given(*found.conditions)
        self.granted.append(Granted(need, found, user_line(traceback.walk_stack(caller))))
        self._equal.clear()
        return True

    def _demand(self, denial: _Denial, depth: int, *, is_required: bool) -> Need:
        """What the check needs that is `depth` frames out from the comparison."""
        check, sides = denial.frames[depth - 1], {denial.left, denial.right}
        # The check would also have passed if it had found one side equal to something else.
        escapes = dict.fromkeys(
            self._equality(other.left, other.right)
            for other in self._denials
            if len(sides & {other.left, other.right}) == 1 and check in other.frames
        )
        equality = self._equality(denial.left, denial.right)
        return Need(equality, is_required, list(escapes), check=(denial.site[:depth], True))

    def _equality(self, left: Polynomial, right: Polynomial) -> Condition:
        return Condition(left, "==", right).map(self._traced_with.in_user_names)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Record nothing meanwhile: proving a condition compares symbolic sizes too."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _are_sizes(self, size: Size, other: Any) -> bool:
        return self._is_ours(size) and self._is_size(other)

    def _is_size(self, value: Any) -> bool:
        return isinstance(value, int | np.integer) or self._is_ours(value)

    def _is_ours(self, size: Any) -> bool:
        return not self._is_paused and getattr(size, "scope", None) is self._scope

    def _polynomial(self, size: Size) -> Polynomial:
        if isinstance(size, int | np.integer):
            return _number(size)
        # By identity, since hashing a size would be overheard. The entry keeps the size alive.
        if id(size) not in self._read:
            self._read[id(size)] = size, Polynomial.of(size)
        return self._read[id(size)][1]

    def _note(self, left: Polynomial, right: Polynomial, caller: FrameType, asker: Asker) -> None:
        key = (left, right, user_line(traceback.walk_stack(caller)), asker)
        self._asked.pop(key, None)
        self._asked[key] = ((caller.f_code, caller.f_lasti),)


_number: Callable[[Any], Polynomial] = functools.lru_cache(maxsize=256)(Polynomial.of)
