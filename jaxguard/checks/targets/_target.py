"""A place to run, as data."""

import dataclasses
import difflib
import gc
from collections.abc import Collection, Iterable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jaxguard import tosa as tosa_format

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_LISTS = ("dtypes", "forbidden_dtypes", "emulated_dtypes", "primitives", "forbidden_primitives")
_LIMITS = ("max_rank", "max_bytes", "max_list_length", "max_nesting", "device_memory")


@dataclasses.dataclass(frozen=True)
class Target:
    """What a place can run. Whatever is left out is not checked.

    Attributes:
        name: What the findings call it.
        dtypes: The only dtypes that it has.
        forbidden_dtypes: Dtypes that it lacks.
        emulated_dtypes: Dtypes that work, but slowly. Each gets a note.
        primitives: The only primitives that it has, by their names in a jaxpr. Calls such as
            `jit` need no mention, but `cond`, `while` and `scan` do.
        forbidden_primitives: Primitives that it lacks.
        max_rank: The most axes of any array.
        max_bytes: The largest size of any array.
        max_list_length: The most operands, or results, of one primitive.
        max_nesting: The greatest depth of `cond`, `while` and `scan`.
        device_memory: The bytes of one device, which the compiler's peak must not exceed.
        platform: JAX must be able to lower the function for this platform.
        exportable: `jax.export` must be able to serialise the function.
        tosa: The function must export to a graph that is valid for this `tosa.Target`.

    >>> npu = Target("npu", dtypes=["int8", "int32"], forbidden_primitives=["while"], max_rank=4)
    >>> sorted(npu.dtypes)
    ['int32', 'int8']
    """

    name: str
    _: dataclasses.KW_ONLY
    dtypes: Collection[Any] | None = None
    forbidden_dtypes: Collection[Any] = ()
    emulated_dtypes: Collection[Any] = ()
    primitives: Collection[str] | None = None
    forbidden_primitives: Collection[str] = ()
    max_rank: int | None = None
    max_bytes: int | None = None
    max_list_length: int | None = None
    max_nesting: int | None = None
    device_memory: int | None = None
    platform: str | None = None
    exportable: bool = False
    tosa: tosa_format.Target | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a target's name comes first, and is a string, not {self.name!r}")
        for field in _LISTS:
            if (given := getattr(self, field)) is not None:
                name_of = dtype_name if field.endswith("dtypes") else str
                object.__setattr__(self, field, frozenset(map(name_of, _listed(given))))
        _refuse_functions(self.forbidden_primitives)
        for field in _LIMITS:
            limit = getattr(self, field)
            if limit is not None and not (isinstance(limit, int) and limit >= 0):
                raise ValueError(f"{field} must be an integer of at least 0, not {limit!r}")
        if self.platform not in (None, *_PLATFORMS):
            raise ValueError(f"platform must be one of {_PLATFORMS}, not {self.platform!r}")
        if not isinstance(self.tosa, tosa_format.Target | None):
            raise TypeError(f"tosa must be a jaxguard.tosa.Target, not {self.tosa!r}")


def _listed(given: Any) -> Iterable[Any]:
    """One item, several, or their names in a string."""
    if isinstance(given, str):
        return given.replace(",", " ").split()
    return given if isinstance(given, Iterable) else [given]


def _refuse_functions(names: Iterable[str]) -> None:
    """To forbid `matmul` or `while_loop` would forbid nothing, and so pass every function."""
    public = vars(jnp) | vars(lax)
    if suspects := {name for name in names if name in public and f"{name}_p" not in public}:
        # JAX has no public list of all its primitives.
        suspects -= {each.name for each in gc.get_objects() if issubclass(type(each), Primitive)}
    if suspects:
        raise ValueError(
            f"{min(suspects)!r} is a function, not a primitive: "
            "jax.make_jaxpr shows the primitives that it is made of"
        )


def dtype_name(dtype: Any) -> str:
    """PRNG keys are all called `"key"`."""
    return "key" if str(dtype).startswith("key") else jnp.dtype(dtype).name


# docs/reference/targets.md gives the source of each rule.
TARGETS = {
    target.name: target
    for target in (
        Target("export", exportable=True),
        Target(
            "tpu",
            platform="tpu",
            forbidden_dtypes="complex128",
            emulated_dtypes="float64",
            device_memory=231 * 10**9,
        ),
        Target("cuda", platform="cuda"),
        Target("tosa", tosa=tosa_format.Target()),
    )
}


def resolve_target(target: str | Target | tosa_format.Target) -> Target:
    """The built-in target of that name, or `target` itself."""
    if isinstance(target, Target):
        return target
    if isinstance(target, tosa_format.Target):
        return Target("tosa", tosa=target)
    if not isinstance(target, str):
        raise TypeError(f"target must be a name or a Target, not {target!r}")
    if target not in TARGETS:
        close = difflib.get_close_matches(target.lower().replace("gpu", "cuda"), TARGETS, n=1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"unknown target {target!r}: choose from {', '.join(TARGETS)}.{guess}")
    return TARGETS[target]
