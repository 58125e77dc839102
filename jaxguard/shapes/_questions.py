"""The equalities that a trace asked about and JAX denied without proof."""

import contextlib
import dataclasses
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxguard._core.files import is_user_file
from jaxguard._core.findings import Source
from jaxguard._core.meta import Size
from jaxguard._core.versions import overhearing_sizes
from jaxguard.shapes._assumptions import Assumptions
from jaxguard.shapes._conditions import Condition

Asker: TypeAlias = Literal["jax", "branch", "set"]

# These are written for symbolic sizes: where they ask, the path for "no" serves every size.
_SIZE_AWARE = frozenset({"jax", "jaxlib", "jaxguard", "numpy", "opt_einsum"})


@dataclasses.dataclass(frozen=True)
class Question:
    """An equality in the user's names.

    Attributes:
        equality: What was asked.
        source: The user's line that was running.
        asker: After a `branch` outside JAX, the trace holds only where the equality is false.
            A `set` or a cache outside JAX met both sizes, which may or may not matter.
    """

    equality: Condition
    source: Source | None
    asker: Asker


class Questions:
    """Collects them from the trace that runs within `overhearing`."""

    def __init__(self, assumed: Assumptions) -> None:
        self._assumed = assumed
        self._asked: dict[tuple[str, str, Source | None, Asker], None] = {}
        self._last_hashed: Size | None = None

    def overhearing(self) -> contextlib.AbstractContextManager[None]:
        return overhearing_sizes(self._on_unequal, self._on_hash)

    def open(self) -> list[Question]:
        """Those that some assumed sizes would answer with yes, the latest first."""
        assumed, equalities = self._assumed, {}
        for left, right in {key[:2] for key in self._asked}:
            equality = Condition.of(assumed.in_user_names(left), "==", assumed.in_user_names(right))
            if not assumed.proves(equality.negated()):
                equalities[left, right] = equality
        return [
            Question(equalities[left, right], source, asker)
            for left, right, source, asker in reversed(self._asked)
            if (left, right) in equalities
        ]

    def _on_unequal(self, size: Size, other: Any, caller: FrameType) -> None:
        is_size = isinstance(other, int | np.integer) or self._is_ours(other)
        if is_size and self._is_ours(size):
            other = other if self._is_ours(other) else int(other)
            self._note(size, other, caller, "jax" if _is_size_aware(caller) else "branch")

    def _on_hash(self, size: Size, caller: FrameType) -> None:
        """A set or a dict finds sizes unequal by their hashes, without asking."""
        if _is_size_aware(caller) or not self._is_ours(size):
            return
        for number in _numbers_in_sets(caller):
            self._note(size, number, caller, "branch")
        if self._last_hashed is not None and str(self._last_hashed) != str(size):
            self._note(self._last_hashed, size, caller, "set")
        self._last_hashed = size

    def _is_ours(self, size: Any) -> bool:
        return getattr(size, "scope", None) is self._assumed.scope

    def _note(self, left: Size, right: Size, caller: FrameType, asker: Asker) -> None:
        key = (str(left), str(right), user_line(traceback.walk_stack(caller)), asker)
        self._asked.pop(key, None)
        self._asked[key] = None


def user_line(frames: Iterator[tuple[FrameType, int]]) -> Source | None:
    """The first of these lines that is the user's."""
    for frame, line in frames:
        if is_user_file(frame.f_code.co_filename) and not _is_size_aware(frame):
            return Source(frame.f_code.co_filename, line, frame.f_code.co_name)
    return None


def _is_size_aware(frame: FrameType) -> bool:
    # By module, since the methods that `dataclass` writes have no file.
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    is_stdlib = package in sys.stdlib_module_names and not is_user_file(frame.f_code.co_filename)
    return package in _SIZE_AWARE or is_stdlib


def _numbers_in_sets(frame: FrameType) -> list[int]:
    sets = (constant for constant in frame.f_code.co_consts if isinstance(constant, frozenset))
    return sorted(item for items in sets for item in items if type(item) is int)
