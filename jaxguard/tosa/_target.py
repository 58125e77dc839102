"""What an implementation of TOSA offers: profiles, extensions and a level."""

import dataclasses
import re
from collections.abc import Iterable


@dataclasses.dataclass(frozen=True)
class Level:
    """The ranges that an implementation supports. A tensor has under `2**max_log2_size` bytes."""

    name: str
    max_rank: int
    max_kernel: int
    max_stride: int
    max_scale: int
    max_log2_size: int
    max_nesting: int
    max_tensor_list: int


LEVELS = {
    "8K": Level("8K", 6, 8192, 8192, 256, 31, 6, 64),
    "NONE": Level("none", 32, 2**31 - 1, 2**31 - 1, 2048, 63, 256, 256),
}
PROFILES = ("PRO-INT", "PRO-FP")
EXTENSIONS = {
    **dict.fromkeys(("EXT-INT16", "EXT-INT4", "EXT-DOUBLEROUND", "EXT-INEXACTROUND"), "PRO-INT"),
    **dict.fromkeys(("EXT-BF16", "EXT-FP8E4M3", "EXT-FP8E5M2", "EXT-FFT"), "PRO-FP"),
    **dict.fromkeys(("EXT-VARIABLE", "EXT-CONTROLFLOW", "EXT-DYNAMIC")),
}
"""Each extension, and the profile that it builds on if only one will do."""


@dataclasses.dataclass(frozen=True, init=False)
class Target:
    """An implementation of TOSA 1.0.

    The default is both profiles at level 8K, with every extension but EXT-DYNAMIC, which waives
    rules instead of adding to them. A target that names its profiles has only the extensions that
    it names. Case and the prefixes `PRO-` and `EXT-` do not matter.

    >>> print(Target("int", ["int16", "controlflow"]))
    PRO-INT + EXT-CONTROLFLOW + EXT-INT16 at level 8K
    """

    profiles: frozenset[str]
    extensions: frozenset[str]
    level: Level

    def __init__(
        self,
        profiles: str | Iterable[str] | None = None,
        extensions: str | Iterable[str] | None = None,
        level: str | Level = "8K",
    ) -> None:
        if extensions is None:
            extensions = set(EXTENSIONS) - {"EXT-DYNAMIC"} if profiles is None else ()
        offered = _choose("profile", PROFILES if profiles is None else profiles, PROFILES)
        added = _choose("extension", extensions, EXTENSIONS)
        if not offered:
            raise ValueError("a TOSA target needs at least one profile")
        for extension in sorted(added):
            if EXTENSIONS[extension] not in {None, *offered}:
                raise ValueError(f"{extension} needs the profile {EXTENSIONS[extension]}")
        if not isinstance(level, Level):
            level = LEVELS[_spelling("level", level, LEVELS)]
        vars(self).update(profiles=offered, extensions=added, level=level)

    def lacks(self, needs: frozenset[str]) -> list[str]:
        return sorted(needs - self.profiles - self.extensions)

    def __str__(self) -> str:
        parts = " + ".join([*sorted(self.profiles), *sorted(self.extensions)])
        return f"{parts} at level {self.level.name}"


def resolve_target(target: Target | str | None) -> Target:
    """A target, also from a list of its parts such as `"PRO-INT, EXT-INT16, 8K"`."""
    if isinstance(target, Target):
        return target
    if not isinstance(target, str | None):
        raise TypeError(f"target must be a jaxguard.tosa.Target or a string, not {target!r}")
    parts = _choose("profile, extension or level", target or (), [*PROFILES, *EXTENSIONS, *LEVELS])
    levels = parts.intersection(LEVELS) or {"8K"}
    if len(levels) > 1:
        raise ValueError(f"a TOSA target has one level, and {target!r} names two")
    return Target(
        parts.intersection(PROFILES) or None, parts.intersection(EXTENSIONS) or None, *levels
    )


def _choose(what: str, words: str | Iterable[str], known: Iterable[str]) -> frozenset[str]:
    words = re.findall(r"[^\s,+]+", words) if isinstance(words, str) else words
    return frozenset(_spelling(what, word, known) for word in words)


def _spelling(what: str, word: str, known: Iterable[str]) -> str:
    wanted = str(word).upper().replace("_", "-")
    for name in known:
        if wanted in (name, name.rpartition("-")[2]):
            return name
    raise ValueError(f"unknown TOSA {what} {word!r}: choose from {', '.join(known)}")
