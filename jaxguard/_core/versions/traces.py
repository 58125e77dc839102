"""The transformations that are running now, and their tracers."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import jax
from jax import api_util
from jax.extend import linear_util, source_info_util
from jax.extend.core import (
    Literal,
    find_top_trace,
)
from jax.interpreters import partial_eval

from jaxguard._core.files import is_jax_file
from jaxguard._core.versions.jaxprs import RECOMPUTED

Result = TypeVar("Result")


def call_on_tracers(fn: Callable[[list[Any]], Result], avals: Sequence[Any]) -> Result:
    """`fn(tracers)`, in a trace that is thrown away. Unlike a jit's, it is not cached or logged."""
    results = []

    def traced(*tracers: Any) -> list[Any]:
        results.append(fn(list(tracers)))
        return []

    info = api_util.debug_info("jaxguard", traced, avals, {})
    partial_eval.trace_to_jaxpr_dynamic(linear_util.wrap_init(traced, debug_info=info), avals)
    return results[0]


@contextlib.contextmanager
def configured(option: str, value: bool) -> Iterator[None]:
    """Set an option for which JAX has no public context. One that this JAX lacks is passed over."""
    if getattr(jax.config, option, value) == value:
        yield
        return
    jax.config.update(option, value)
    try:
        yield
    finally:
        jax.config.update(option, not value)


def scans_with_carries() -> contextlib.AbstractContextManager[None]:
    """Turns `jax_scan3` off. Its scan has no effect on record, so jit drops one with no outputs."""
    return configured("jax_scan3", False)


def keep_when_split(trace: Any, operands: Sequence[Any], result: Any) -> None:
    """Have partial evaluation keep the equation of an unused `result`, as if it had an effect."""
    if isinstance(result, partial_eval.JaxprTracer):  # Otherwise it is in the known part.
        trace.effect_handles.append(SimpleNamespace(parents=list(operands), recipe=result.recipe))


def traced_function(jaxpr: Any) -> str:
    """The name and place of the function that `jaxpr` is a trace of, through any transformation."""
    return str(jaxpr.debug_info.func_src_info)


def functions_being_traced() -> list[str]:
    """The same for each jaxpr that is being made now."""
    traces: list[Any] = _running_traces()
    return [traced_function(t.frame) for t in traces if type(t).__name__ == "DynamicJaxprTrace"]


def is_recomputing() -> bool:
    """Whether the operation that is running repeats a forward one for `jax.checkpoint`."""
    return RECOMPUTED in str(source_info_util.current_name_stack())


RULE_CALLERS = frozenset({"_flatten_jvp", "_flatten_fwd", "_flatten_bwd"})


def running_derivative_rule() -> str | None:
    """The name of the `custom_jvp` or `custom_vjp` rule that is running now, if one is."""
    rule = None
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if not is_jax_file(frame.f_code.co_filename):
            rule = frame.f_code.co_name
        elif frame.f_code.co_name in RULE_CALLERS:
            return rule
    return None


def outermost_trace() -> object | None:
    """An object that lives as long as the outermost running transformation. `None` if eager."""
    return next(reversed(_running_traces()), None)


def is_eager() -> bool:
    """Whether no transformation is running. It is quicker than `outermost_trace`."""
    return type(find_top_trace(None)).__name__ == "EvalTrace"


def is_staging() -> bool:
    """Whether operations go into a jaxpr, as under `jit`, instead of running."""
    return any(type(trace).__name__ == "DynamicJaxprTrace" for trace in _running_traces())


def staged_equation(x: Any) -> Any:
    """What gave `x` in the trace that jit is making: its `primitive`, `params` and `in_tracers`.

    It is `None` for an argument, a constant, or a value of another transformation.
    """
    return x.parent if isinstance(x, partial_eval.DynamicJaxprTracer) else None


def is_staged_literal(x: Any) -> bool:
    return isinstance(x, partial_eval.DynamicJaxprTracer) and isinstance(x.val, Literal)


def _running_traces() -> list[object]:
    traces: list[object] = []
    trace = find_top_trace(None)
    while trace is not None and type(trace).__name__ != "EvalTrace":
        traces.append(trace)
        trace = getattr(trace, "parent_trace", None)
    return traces
