"""`jit`: a real `jax.jit` around a function that checks its own trace.

The wrapper traces `fn` under an inner jit, checks that jaxpr, and then calls the inner jit, which
JAX answers from its cache and inlines. So `fn` is traced once, and neither the compiled program
nor the path of a call holds anything of jaxguard's.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, overload

import jax

from jaxguard._core import versions
from jaxguard._core.errors import GuardWarning, raise_findings
from jaxguard._core.findings import Finding, Source
from jaxguard._core.kinds import ShapeGuardKind
from jaxguard._core.paths import named_arguments
from jaxguard._core.report import Report
from jaxguard._core.source import caller_source, function_source
from jaxguard._core.tracing import Leaves, Trace, dynamic_places
from jaxguard._core.walker import Body
from jaxguard.checks.checking import Settings, is_observed, observing
from jaxguard.checks.program import Program
from jaxguard.checks.targets import Target

Function: TypeAlias = Callable[..., Any]

listeners: list[Callable[[Report], None]] = []
"""Each gets the new findings of every trace."""


@overload
def jit(fn: Function, /, **options: Any) -> Any: ...
@overload
def jit(**options: Any) -> Callable[[Function], Any]: ...
def jit(
    fn: Function | None = None,
    /,
    *,
    target: str | Target | None = None,
    ignore: str | Iterable[str] = (),
    **options: Any,
) -> Any:
    """`jax.jit`, with all of its `options`, and the checks of `check` once for each trace.

    Errors raise, and each warning goes through `warnings` once, as a `GuardWarning`. The result's
    `report()` gives all findings so far, notes included.

    >>> @jit(donate_argnums=0)
    ... def step(total, x):
    ...     return total + x.sum()
    >>> float(step(jax.numpy.float32(1), jax.numpy.ones(3))), step.report()
    (4.0, no findings)
    """
    settings = Settings.of(target, ignore)
    if fn is None:
        return functools.partial(jit, target=target, ignore=settings.ignored, **options)
    wrapper = checked(fn, options, lambda: settings)
    jitted: Any = jax.jit(wrapper, **options)
    jitted.report = wrapper.report
    return jitted


def checked(
    fn: Function,
    options: Mapping[str, Any],
    settings: Callable[[], Settings],
    *,
    enforce: bool = True,
) -> Any:
    """What to jit in place of `fn`. Without `enforce`, findings only go to the listeners.

    `settings` is asked at each trace, when the user's own rules have had time to register.
    """
    shared = {name: options[name] for name in options if name.startswith(("static_", "donate_"))}
    source = function_source(fn) or caller_source()
    found: dict[tuple[Any, ...], Finding] = {}

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_observed() or versions.is_jit_disabled():  # The outer check sees this too.
            return fn(*args, **kwargs)
        # Made here, since a jit comes back from cloudpickle without its `trace`.
        inner = jax.jit(fn, inline=True, **shared)
        with observing() as (contracts, signals):
            program = _program(fn, inner, args, kwargs, source)
            result = None if contracts.marked else inner(*args, **kwargs)
        program.signals = signals
        report = settings().report(program, contracts)
        new = [finding for finding in report.findings if cause(finding) not in found]
        _announce(Report(new), source, enforce)
        found.update((cause(finding), finding) for finding in new)
        # A broken contract raises under a plain jit too.
        raise_findings([f for f in report.errors if enforce or isinstance(f.kind, ShapeGuardKind)])
        # Markers can change what autodiff saves, so a trace with them is never compiled.
        return inner(*args, **kwargs) if contracts.marked else result

    wrapper.__name__ = versions.jit_name(fn)
    wrapper.report = lambda: Report(found.values())  # type: ignore[attr-defined]
    return wrapper


def cause(finding: Finding) -> tuple[Any, ...]:
    """What stays the same when one fault is met in another trace, with other shapes."""
    return finding.kind, finding.source or finding.message, finding.path


def _program(
    fn: Function, inner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], source: Source | None
) -> Program:
    traced = inner.trace(*args, **kwargs)
    body, named = Body.of(traced.jaxpr), named_arguments(fn, args, kwargs)
    places = dynamic_places(len(args), kwargs, *versions.static_arguments(inner))
    result = traced.out_tree.unflatten(body.jaxpr.outvars)
    arguments, results = [named[place] for place in places], [("result", result)]
    if unpacked := versions.unpack_filter_jit(fn, args, result):
        fn, arguments, results = unpacked
        source = function_source(fn) or source
    donated = [info.donated for info in jax.tree.leaves(traced.args_info)]
    # JAX passes the tracers of an outer transformation that `fn` closes over as first arguments.
    if closure := body.jaxpr.invars[: len(body.jaxpr.invars) - len(donated)]:
        arguments.insert(0, ("closure", [var.aval for var in closure]))
    inputs = jax.tree.leaves([value for _, value in arguments])
    trace = Trace(body, inputs, inputs, Leaves.of(arguments), Leaves.of(results))
    return Program(
        trace,
        source,
        donated=[False] * len(closure) + donated,
        is_library_wrapper=versions.is_flax_wrapper(fn),
        donates_all=unpacked is not None,
    )


def _announce(report: Report, source: Source | None, warn: bool) -> None:
    for listener in listeners:
        listener(report)
    for finding in report.warnings if warn else ():
        place = finding.source or source or Source("<unknown>", 0, "")
        warnings.warn_explicit(f"\n{finding}", GuardWarning, place.file, place.line)
