"""`recompile`: a function keeps compiling."""

import collections
import dataclasses
import re
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxguard._core import versions
from jaxguard._core.findings import Finding, Severity
from jaxguard._core.kinds import LoopKind
from jaxguard._core.paths import named_arguments
from jaxguard.checks._hooking import Callee
from jaxguard.checks._registry import Suspicion
from jaxguard.cli._loops.calls import CallSite, current_site
from jaxguard.cli._loops.runs import CallChain
from jaxguard.cli._loops.steps import Traces

if TYPE_CHECKING:
    from jaxguard.recording._capture.signatures import Signature

# Beyond these many compilations after the first, they are no longer a few.
_FEW_COPIES, _FEW_SETTINGS, _FEW_BUCKETS, _MANY_BUCKETS = 1, 6, 10, 47
_MOST_REASONS = 32
_MOST_PRINTED = 16


class CompilingCall(NamedTuple):
    """A call that compiled. Keep none. It has no `jaxpr` if JAX cannot cache its trace."""

    callee: Callee
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    traces: Traces
    jaxpr: Any
    seconds: float
    run: CallChain | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recompiles(Suspicion):
    """How often a function compiled in how many calls, and the seconds after the first time."""

    function: str
    compilations: int
    calls: int
    seconds: float


@dataclasses.dataclass(frozen=True)
class Reason:
    """Why a call compiled. Those that differ only in their words are one."""

    attribute: str
    path: str | None
    text: str = dataclasses.field(compare=False)
    remedy: str = dataclasses.field(compare=False)


NEW_FUNCTION = Reason(
    "function",
    None,
    "it is a new function object each time, and JAX's caches go by identity",
    "jit it once, outside the loop, and pass what changes as an argument",
)
NEVER_EQUAL = Reason(
    "structure",
    None,
    "the static part of an argument differs each time that it is flattened",
    "give the static fields of its class values that compare equal",
)
UNEXPLAINED = Reason(
    "nothing",
    None,
    "no argument changed",
    "look for a changed JAX setting or mesh, or a cleared cache",
)
_REMEDIES = {
    "shape": "pad it to one shape, or to a few buckets",
    "static value": "pass it as an array, or keep it to a few values that compare equal",
    "structure": "give it the same pytree structure on every call, with equal static fields",
}


def _signature(compilation: CompilingCall) -> "Signature":
    """What JAX compiles a call for. It holds the static arguments."""
    # Only a function that keeps compiling needs this, and the import takes a while.
    from jaxguard.recording._capture.observing import ARRAYS, NUMBERS
    from jaxguard.recording._capture.signatures import Signature, boxed

    callee, args, kwargs = compilation[:3]
    if versions.is_jitted_by_filter_jit(callee.fn):
        arguments = versions.filter_jit_arguments(args)[1]
        return Signature.of_named(arguments, lambda kind: issubclass(kind, ARRAYS))
    arguments = named_arguments(callee.fn, *boxed(args, kwargs, *callee.statics))
    return Signature.of_named(arguments, lambda kind: issubclass(kind, ARRAYS + NUMBERS))


def _difference(old: "Signature", new: "Signature") -> Reason:
    from jaxguard.recording._capture.signatures import explain

    causes, _ = explain(new, [old], {})
    if not causes:
        return UNEXPLAINED
    # A static length that goes with a shape is a bucket too.
    cause = next((each for each in causes if each.attribute == "shape"), causes[0])
    if cause.path == "self" and cause.after.startswith("<function"):  # How Equinox passes it.
        return NEW_FUNCTION
    remedy = _REMEDIES.get(cause.attribute, f"give it the same {cause.attribute} on every call")
    return Reason(cause.attribute, cause.path, str(cause), remedy)


def _program_digest(jaxpr: Any) -> int:
    """Equal for two traces that differ only in the arrays that they close over."""
    return hash(re.sub(r"0x[0-9a-f]+", "", str(jaxpr)))


def _weights(tree: Any) -> list[Any]:
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array | np.ndarray))
    return [x for x in arrays if x.size > 1 and jnp.issubdtype(x.dtype, jnp.inexact)]


class Compiles:
    """The compilations of one function, however often it is jitted or its closure is made.

    Attributes:
        again: Those that came in the middle of one piece of work. A sweep over sizes or settings
            compiles for each, and has to.
        in_training: Those of them at which a training run went on.
        copies: Those of these that gave the same program as the time before.
    """

    def __init__(self) -> None:
        self.calls = self.total = self.again = self.in_training = self.copies = 0
        self._seconds = 0.0
        self._last_call = 0
        self._reasons = collections.Counter[tuple[Reason, CallSite]]()
        # Of the compilation before:
        self._function = 0
        self._signature: weakref.ref[Signature] | None = None
        self._program: int | None = None
        self._arrays: list[weakref.ref[Any]] = []

    def add(self, compilation: CompilingCall) -> None:
        self.total += 1
        reason = self._reason(compilation)
        is_copy = self._is_copy(compilation, reason)
        shares_an_array = self._shares_an_array(compilation)
        if self.total == 1:
            return
        site, run = current_site(), compilation.run
        is_training = run is not None and run.is_chained
        may_be_training = run is not None and run.calls > 1
        # A benchmark goes through sizes, or times the compiler itself.
        is_likely_related = (may_be_training or is_copy) and not site.is_timed
        self.again += is_training or shares_an_array or is_likely_related
        self.in_training += is_training
        self.copies += is_training and is_copy
        self._seconds += compilation.seconds
        self._last_call = self.calls
        if reason and (len(self._reasons) < _MOST_REASONS or (reason, site) in self._reasons):
            self._reasons[reason, site] += 1

    def _reason(self, compilation: CompilingCall) -> Reason | None:
        """`None` while it is not known: most functions compile once or twice."""
        traces = compilation.traces
        function, self._function = self._function, traces.serial
        if self.total == 1:
            return None
        if function != traces.serial:
            return NEW_FUNCTION
        if compilation.jaxpr is None:
            return UNEXPLAINED if compilation.callee.is_pmap else NEVER_EQUAL
        if self.total == 2:
            return None
        old = self._signature() if self._signature else None
        new = _signature(compilation)
        self._signature = weakref.ref(new)
        if compilation.callee.is_pmap:
            traces.keep_for_pmap(new)
        else:
            traces.keep(new, compilation.jaxpr)
        if old is None:
            return None if self.total == 3 else UNEXPLAINED
        return _difference(old, new)

    def _is_copy(self, compilation: CompilingCall, reason: Reason | None) -> bool:
        before, self._program = self._program, None
        attribute = reason.attribute if reason else None
        is_needless = attribute in ("function", "static value", "structure")
        if compilation.jaxpr is None or not (is_needless or (self.total == 3 and not reason)):
            return False
        if self.total > _MOST_PRINTED:  # To print a jaxpr takes about as long as to trace it.
            return False
        self._program = _program_digest(compilation.jaxpr)
        return is_needless and self._program == before

    def _shares_an_array(self, compilation: CompilingCall) -> bool:
        """Whether it works on the weights, or the results, of the compilation before."""
        given = _weights((compilation.args, compilation.kwargs))
        earlier = {id(reference()) for reference in self._arrays}
        self._arrays = list(map(weakref.ref, [*given, *_weights(compilation.result)]))
        return not earlier.isdisjoint(map(id, given))

    def findings(self, name: str) -> Iterator[Finding]:
        if not self._reasons:
            return
        (reason, site), _ = self._reasons.most_common(1)[0]
        is_sure = self._keeps_compiling(reason, site)
        if not is_sure and (self.total <= _MANY_BUCKETS or site.is_timed):
            return
        yield Recompiles(
            kind=LoopKind.RECOMPILE,
            severity=Severity.WARNING if is_sure else Severity.NOTE,
            message=f"{name} compiled {self.total} times in {self.calls} calls, "
            f"which lost {self._seconds:.2f} s",
            source=site.source,
            path=reason.path,
            paths=(reason.path,) if reason.path else (),
            notes=(reason.text,),
            help=reason.remedy,
            function=name,
            compilations=self.total,
            calls=self.calls,
            seconds=self._seconds,
        )

    def _keeps_compiling(self, reason: Reason, site: CallSite) -> bool:
        if reason is UNEXPLAINED and site.is_timed:
            return False  # It is the compiler that is being timed.
        if self.again > _FEW_BUCKETS and 2 * self.again > self.calls:
            return True
        if self.copies > _FEW_COPIES:
            return True
        if reason.attribute != "shape":
            # Settings that take turns have all been seen by the middle of the run.
            return self.in_training > _FEW_SETTINGS and 2 * self._last_call > self.calls
        if self.in_training > _FEW_SETTINGS and self.total >= 0.9 * self.calls:
            return True
        is_often = self.in_training > _FEW_BUCKETS and 5 * self.in_training >= self.calls
        return is_often or self.in_training > _MANY_BUCKETS
