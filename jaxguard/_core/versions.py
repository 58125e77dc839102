"""What jaxguard knows of JAX's internals, and of the differences between its versions."""

import contextlib
import functools
import inspect
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import jax
from jax import api_util
from jax.extend import linear_util, source_info_util
from jax.extend.core import (
    ClosedJaxpr,
    DebugInfo,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    find_top_trace,
)
from jax.interpreters import mlir, partial_eval
from jaxlib import _jax, lapack, xla_client

from jaxguard._core.files import is_jax_file, is_plumbing_file, is_user_file
from jaxguard._core.paths import named_arguments

Frame: TypeAlias = tuple[CodeType, int]
"""A function's code, and the bytecode offset that it had reached."""
Named: TypeAlias = list[tuple[str, Any]]
Result = TypeVar("Result")


# Under JAX's upgrade flags, and for a few of its newest functions, one primitive wraps many.
_WRAPPER = "call_hi_primitive"
WRAPPING_PRIMITIVES = frozenset({_WRAPPER, "vprim"})
_OLDER_NAMES = {
    "CheckpointName": "name",
    "CheckpointNameFwd": "name",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "PrimalLeftTangentRight": "name",
    "RematTraced": "remat2",
    "Scan3": "scan",
}


def primitive_name(eqn: JaxprEqn) -> str:
    """The name of the primitive. One that replaces an older one goes by that one's name."""
    name = eqn.primitive.name
    params = eqn.params
    while name == "vprim":  # Equinox's, for one of its own under each `vmap`.
        name, params = params["prim"].name, dict(params["params"])
    if name != _WRAPPER:
        return name
    name = type(eqn.params["_prim"]).__name__
    return _OLDER_NAMES.get(name, name)


def primitive_params(eqn: JaxprEqn) -> Mapping[str, Any]:
    params = eqn.params
    return params["_prim"].params if eqn.primitive.name == _WRAPPER else params  # type: ignore[no-any-return]


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    params = primitive_params(eqn)
    if "num_carry" in params:  # 0.10
        return params["num_consts"], params["num_carry"]
    if "extensives" in params:  # Under `jax_scan3` the carry is in references, among the constants.
        return list(params["extensives"]).count(False), 0
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def called_jaxpr(eqn: JaxprEqn) -> Any:
    """The body of a call, whose name differs by primitive, and for a composite by version."""
    params = primitive_params(eqn)
    if "traced" not in params:
        return params.get("jaxpr") or params.get("call_jaxpr") or params["call"]
    closed = params["traced"].jaxpr
    if len(closed.in_avals) == len(eqn.invars):
        return closed
    # Remat gives a `custom_vjp` operands that only its forward rule reads, after its closure.
    start = len(jax.tree.leaves(eqn.params["_prim"].in_avals[0]))
    end = start + len(eqn.invars) - len(closed.in_avals)
    inner, consts = split_consts(closed)
    unread = [Var(atom.aval) for atom in eqn.invars[start:end]]
    invars = [*inner.invars[:start], *unread, *inner.invars[start:]]
    return _closed(inner.constvars, consts, invars, inner.outvars, inner.eqns, inner.effects)


def jaxpr_of(eqn: JaxprEqn) -> Any:
    """A jaxpr of this one equation, with an input for each operand."""
    invars: list[Any] = [Var(atom.aval) for atom in eqn.invars]
    closed = _closed([], [], invars, eqn.outvars, [eqn.replace(invars=invars)], eqn.effects)
    return split_consts(closed)[0]


def _closed(constvars: Any, consts: Any, invars: Any, outvars: Any, eqns: Any, effects: Any) -> Any:
    names = DebugInfo("jaxguard", "<jaxguard>", None, None)
    return ClosedJaxpr(Jaxpr(constvars, invars, outvars, eqns, effects, names), consts)


def bind_again(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    """What the primitive of `eqn` gives for other operands, with its parameters and its context."""
    with eqn.ctx.manager:
        return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))


def held_aval(aval: Any) -> Any:
    """The type of what a reference holds. Any other type stays as it is."""
    return aval.inner_aval if isinstance(aval, jax.ref.AbstractRef) else aval


def split_consts(jaxpr: Any) -> tuple[Any, list[Any]]:
    """The equations of a jaxpr, open or closed, and the values of its `constvars`."""
    # 0.10 has a `ClosedJaxpr` around the `Jaxpr`; later versions have one class for both.
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def static_arguments(fn: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The positions and names that `fn` holds static, if it came from `jax.jit`."""
    info = getattr(fn, "_jit_info", None)
    return (info.static_argnums, info.static_argnames) if info else ((), ())


def split_compiler_options(fn: Any) -> tuple[Any, dict[str, Any]]:
    """`fn` without its jit's compiler options, which JAX refuses inside a trace, and those."""
    info = getattr(fn, "_jit_info", None)
    if info is None or not info.compiler_options_kvs:
        return fn, {}
    jit = sys.modules["jax._src.pjit"]._cpp_pjit
    return jit(fn._fun, info._replace(compiler_options_kvs=())), dict(info.compiler_options_kvs)


def is_filter_jit(fn: Any) -> bool:
    """Whether `fn` came from `equinox.filter_jit`, which traces arrays only."""
    return type(fn).__module__ == "equinox._jit"


# What JAX calls its transformations in a name stack.
FORWARD_PASS, BACKWARD_PASS, RECOMPUTED, MAPPED = "jvp", "transpose", "rematted_computation", "vmap"
_TRANSFORM = type(source_info_util.new_name_stack().transform(MAPPED).stack[0])


def transformations(eqn: JaxprEqn, holder: JaxprEqn | None = None) -> list[str]:
    """Those that made `eqn` inside its own jaxpr, which is one of `holder`'s, outermost first.

    JAX tells them apart from named scopes by their class. Only recomputing is a mere scope, which
    counts where remat can have put it.
    """
    found, stack = [], eqn.source_info.name_stack.stack
    for place, entry in enumerate(stack):
        if type(entry) is _TRANSFORM:
            found.append(entry.name)
        elif entry.name == RECOMPUTED and _can_recompute(eqn, holder, stack[place + 1 :]):
            found.append(RECOMPUTED)
    return found


def _can_recompute(eqn: JaxprEqn, holder: JaxprEqn | None, following: Sequence[Any]) -> bool:
    if holder is not None and holder.params.get("differentiated"):  # The backward half of a remat.
        return True
    # Under `jax_remat3` the scope is around a call, or on 0.10 around the equations of its body.
    if not following:
        return eqn.primitive.name == _WRAPPER
    return [entry.name for entry in following[:2]] == [FORWARD_PASS, FORWARD_PASS]


def scope_names(eqn: JaxprEqn) -> list[str]:
    """The named scopes around `eqn`, inside its own jaxpr."""
    stack = eqn.source_info.name_stack.stack
    return [entry.name for entry in stack if type(entry) is not _TRANSFORM]


@contextlib.contextmanager
def source_context(eqn: JaxprEqn) -> Iterator[None]:
    """Equations made in this context get the traceback, the scopes and the context of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def equation_frames(eqn: JaxprEqn) -> Iterable[Frame]:
    """The frames that made `eqn`, innermost first. They end at the function that was traced."""
    recorded = eqn.source_info.traceback
    return zip(*recorded.raw_frames(), strict=True) if recorded else ()


def tracebacks(eqns: Iterable[JaxprEqn]) -> list[Hashable]:
    """What made each equation. Two are equal if their frames are, and identical if one run."""
    return [eqn.source_info.traceback for eqn in eqns]


def share_a_traceback(first: JaxprEqn, second: JaxprEqn) -> bool:
    return first.source_info.traceback is second.source_info.traceback


def is_jax_function(eqn: JaxprEqn) -> bool:
    """Whether `eqn` calls one of JAX's own jitted functions, such as `jnp.where`."""
    # Other libraries also jit wrappers around the user's function, so only JAX's own count.
    if eqn.primitive.name != "jit":
        return False
    return _is_jax_definition(eqn.params["jaxpr"].jaxpr.debug_info.func_src_info or "")


@functools.lru_cache(maxsize=4096)
def _is_jax_definition(name_at_file: str) -> bool:
    name, _, place = name_at_file.rpartition(" at ")
    if name in _AROUND_THE_USERS or Path(place).name.startswith("pmap.py"):
        return False
    return is_jax_file(place)


# These functions of JAX, and `pmap`, run one of the user's.
_AROUND_THE_USERS = frozenset({"_odeint_wrapper", "_piecewise", "fori_loop", "map", "scan"})

# What some of JAX's public functions are called in a jaxpr.
BERNOULLI = "_bernoulli"
LINSPACE, RANDINT, SHUFFLE = "_linspace", "_randint", "_shuffle"
INDEXING_FUNCTIONS = frozenset({"_take", "take_along_axis", "put_along_axis"})
PLAIN_ARITHMETIC = frozenset({"cumsum", "diff", "_einsum"})
"""They wrap as the same arithmetic would if it were written out."""
SINGULAR_FUNCTIONS = frozenset({"norm", "vector_norm", "_std", "log2", "log10", "true_divide"})
"""Their derivative is not finite everywhere, and they do nothing about it."""

_INDEXING_FILES = ("ops/scatter.py", "numpy/lax_numpy.py", "numpy/setops.py", "numpy/sorting.py")
_INDEXING_FRAMES = frozenset({"_scatter_update", "_scatter_impl"})


def indexes_on_its_own(code: CodeType) -> bool:
    """Whether this function of JAX's, such as `segment_sum`, does more than pass an index on."""
    is_in_file = Path(code.co_filename).as_posix().endswith(_INDEXING_FILES)
    return is_in_file and code.co_name not in _INDEXING_FRAMES


# The same equation can be meant or accidental. These functions of JAX, in its traceback, tell.
CAST_FRAMES = frozenset({"astype", "asarray", "array", "convert_element_type"})
POWER_FRAMES = frozenset({"power"})
NEW_AXIS_FRAMES = frozenset({"rewriting_take", "expand_dims", "broadcast_to", "outer", "meshgrid"})
ZERO_GRADIENT_FRAMES = frozenset({"instantiate_zeros", "zeros_like_aval"})
CUSTOM_RULE_FRAMES = frozenset(
    {"process_custom_jvp_call", "process_custom_vjp_call", "_flatten_fwd"}
    | {"custom_jvp3.__call__", "custom_vjp3.__call__"}  # Under the upgrade flags.
)
BACKWARD_RULE_FRAMES = frozenset({"_flatten_bwd"})
CLIPPING_FRAMES = frozenset({"dynamic_slice", "dynamic_update_slice"})
BATCHING_FRAMES = frozenset({"vmap_f", "matchaxis", "_pjit_batcher", "bdim_at_front"})
GRADIENT_FRAMES = frozenset({"value_and_grad_f", "vjp"})
WRITING_FRAMES = frozenset({"fill_diagonal", "place", "put", "put_along_axis"})
JACOBIAN_FRAMES = frozenset({"jacfun"})
INDEX_DRAW_FRAMES = frozenset({"permutation", "choice"})

# Functions of other packages, each by its package and the start of its qualified name.
TABULATING_CALLERS = [("equinox", "RotaryPositionalEmbedding.")]
"""Equinox computes this layer's table while it traces."""
PROMOTING_CALLERS = [("flax", "promote_dtype")]
"""Flax casts to the promoted type, so what looks explicit to JAX is a promotion to its user."""
ASSERTING_FUNCTIONS = frozenset({("equinox", "_error"), ("equinox", "branched_error_if_impl")})
"""`eqx.error_if` calls back only to raise."""


def is_jitted_by_filter_jit(fn: Any) -> bool:
    """Whether `fn` is the wrapper that `eqx.filter_jit` hands to `jax.jit`."""
    return getattr(fn, "__module__", None) == "equinox._jit" and inspect.isfunction(fn)


def filter_jit_traces(leaf: Any) -> bool:
    return bool(sys.modules["equinox"].is_array(leaf))


def filter_jit_arguments(args: Any) -> tuple[Any, Named]:
    """The user's function, and its arguments in the jaxpr's order, from those of that wrapper."""
    donated, kept, static = args
    arrays, parts = donated | kept, {}
    for part, (others, structure) in zip(("fun", "first", "rest"), static, strict=True):
        leaves = zip(arrays[part], others, strict=True)
        parts[part] = structure.unflatten([other if x is None else x for x, other in leaves])
    rest, kwargs = parts["rest"]
    positional = [parts["first"], *rest][:-1]  # Equinox adds a `None`.
    named = named_arguments(parts["fun"], positional, kwargs)
    first = len(positional[:1])
    groups = {"fun": [("self", parts["fun"])], "first": named[:first], "rest": named[first:]}
    return parts["fun"], [x for part in (*sorted(donated), *sorted(kept)) for x in groups[part]]


def filter_jit_results(result: Any) -> Named:
    """That wrapper's results, with the user's put together again."""
    marker, arrays, others = result
    return [("marker", marker), ("result", sys.modules["equinox"].combine(arrays, others.value))]


def is_flax_wrapper(fn: Any) -> bool:
    """Whether `fn` is what `nnx.jit` jits, which packs arguments and results differently."""
    return type(fn).__module__.startswith("flax.")


def is_nnx_jit(fn: Any) -> bool:
    """Whether `fn` came from `nnx.jit`. Its `jitted_fn` has the same static arguments."""
    return is_flax_wrapper(fn) and type(fn).__name__ in ("JitWrapped", "SimpleJitWrapped")


def slow_path(jitted: Any) -> Callable[..., Any]:
    """The Python function that a jit calls when it has no program ready for its arguments."""
    return cast(Callable[..., Any], jitted.__getstate__()["cache_miss"])


def with_slow_path(jitted: Any, replacement: Callable[..., Any], *, own_dispatch: bool) -> Any:
    """A copy of `jitted` without its attributes, and with another slow path."""
    parts = jitted.__getstate__()
    cache = parts["cache"]
    return _jax.pjit(
        parts["function_name"],
        parts["fun"],
        replacement,
        parts["static_argnums"],
        parts["static_argnames"],
        parts["global_cache_key"],
        parts["pytree_registry"],
        parts["shard_arg_fallback"],
        _jax.PjitFunctionCache(capacity=cache.capacity()) if own_dispatch else cache,
    )


# With no kind of node, it takes each argument for a leaf. Pickle looks it up by these names.
LEAVES_ONLY: Any = type(jax.tree_util.default_registry)(False, False, False, False, False)
LEAVES_ONLY.__module__, LEAVES_ONLY.__name__ = __name__, "LEAVES_ONLY"


def jit_shell(jitted: Any, call: Callable[..., Any]) -> Any:
    """An object of jit's class that only hands its arguments to `call`, in under a microsecond.

    `call` is its slow path. It gives the result with `NO_FAST_PATH`, and so is asked each time.
    """
    parts = jitted.__getstate__()
    return _jax.pjit(
        parts["function_name"],
        parts["fun"],
        call,
        (),
        (),
        parts["global_cache_key"],
        LEAVES_ONLY,
        parts["shard_arg_fallback"],
        _jax.PjitFunctionCache(capacity=8),
    )


NO_FAST_PATH = None, False
CACHE_METHODS = "_cache_size", "_clear_cache", "clear_cache"


def stored_array(x: Any) -> Any:
    """The array itself, or the integers in an array of keys. `None` for anything else."""
    array = getattr(x, "_base_array", x)
    return array if isinstance(array, xla_client.ArrayImpl) else None


def donated_inputs(traced: Any) -> tuple[bool, ...]:
    """For each input of a `Traced`. Its `args_info` would build the pytrees from placeholders."""
    return tuple(traced._params["donated_invars"])


def jit_params(traced: Any) -> Mapping[str, Any]:
    """The parameters that the equation of this call would have."""
    return cast(Mapping[str, Any], traced._params)


def closed_over_tracers(traced: Any) -> list[Any]:
    return list(traced._consts)


def call_on_tracers(fn: Callable[[list[Any]], Result], avals: Sequence[Any]) -> Result:
    """`fn(tracers)`, in a trace that is thrown away. Unlike a jit's, it is not cached or logged."""
    results = []

    def traced(*tracers: Any) -> list[Any]:
        results.append(fn(list(tracers)))
        return []

    info = api_util.debug_info("jaxguard", traced, avals, {})
    partial_eval.trace_to_jaxpr_dynamic(linear_util.wrap_init(traced, debug_info=info), avals)
    return results[0]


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


def jit_name(fn: Any) -> str:
    """What JAX calls the program of `jax.jit(fn)`."""
    while not hasattr(fn, "__name__") and isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", "<unnamed function>"))


# What `jax.monitoring` calls the three stages of making a program.
TRACE_EVENT = "/jax/core/compile/jaxpr_trace_duration"
LOWERING_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"
COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def dispatch_cache_size(fn: Any) -> int | None:
    """How many kinds of call a `jax.jit` or `equinox.filter_jit` has had; `None` for others."""
    jitted = fn._cached if is_filter_jit(fn) else fn
    return jitted._cache_size() if hasattr(type(jitted), "_cache_size") else None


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


# There, buffers that one branch changes and the other hands on are copied, unless the idle branch
# is the first on a CPU and the last on a GPU.
BRANCH_ORDER_CAUSES_COPIES = jax.__version_info__ < (0, 12, 2)


def is_under_pmap() -> bool:
    """Whether a `pmap` is being traced. It is a `shard_map` that types do not tell from others."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(map(_is_pmap_file, files))


def _is_pmap_file(file: str) -> bool:
    return is_jax_file(file) and file.endswith("pmap.py")


UNNAMED_PMAP_AXIS = "_internal_pmap_axis_name"


def is_pmap_body(jaxpr: Jaxpr) -> bool:
    """Whether this body of a `shard_map` is that of a `pmap`."""
    place = (jaxpr.debug_info.func_src_info or "").rpartition(" at ")[2]
    return _is_pmap_file(place.rpartition(":")[0])


class PmapCall(NamedTuple):
    """A call of a `pmap`: its leaves with their device axis, and the specs of its `shard_map`."""

    leaves: Sequence[Any]
    axes: Mapping[Any, int]
    in_specs: Sequence[Any]
    out_specs: Any


def pmap_calling(leaves: Sequence[Any]) -> PmapCall | None:
    """The `pmap` that hands just these leaves to the caller with no user's code between."""
    given = None
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        code = frame.f_code
        if given is None and not is_plumbing_file(code.co_filename):
            return None
        if not _is_pmap_file(code.co_filename):
            continue
        names = frame.f_locals
        if code.co_name == "_fun":
            given = jax.tree.leaves((names["args"], names["kwargs"]))
            if list(map(id, given)) != list(map(id, leaves)):
                return None
        elif given is not None and code.co_name == "wrapped":
            cached = names["cached"]
            specs = cached.in_specs_flat, cached.out_specs
            return PmapCall(names["dyn_args_flat"], cached.mesh.shape, *specs)
    return None


def is_inside_a_jitted_call() -> bool:
    """Whether JAX's own Python for a call of a jit, a `pmap` or a compiled function is running."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(is_jax_file(x) and x.endswith(("pjit.py", "pmap.py", "stages.py")) for x in files)


def staged_equation(x: Any) -> Any:
    """What gave `x` in the trace that jit is making: its `primitive`, `params` and `in_tracers`.

    It is `None` for an argument, a constant, or a value of another transformation.
    """
    return x.parent if isinstance(x, partial_eval.DynamicJaxprTracer) else None


def is_staged_literal(x: Any) -> bool:
    return isinstance(x, partial_eval.DynamicJaxprTracer) and isinstance(x.val, Literal)


def is_optax_placeholder(params: Any) -> bool:
    """Whether `optax.tree_map_params` is calling `init`, to find the copies of the parameters."""
    return type(params).__name__ == "_ParamsPlaceholder"


def state_being_mapped(placeholder: Any) -> Any:
    """The state that `optax.tree_map_params` was given. It shows `init` only the placeholder."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_caller = frame.f_code.co_name == "tree_map_params"
        if is_caller and frame.f_locals.get("placeholder") is placeholder:
            return frame.f_locals.get("state")
    return None


def _running_traces() -> list[object]:
    traces: list[object] = []
    trace = find_top_trace(None)
    while trace is not None and type(trace).__name__ != "EvalTrace":
        traces.append(trace)
        trace = getattr(trace, "parent_trace", None)
    return traces


def padded_result_axis(eqn: JaxprEqn) -> tuple[int, bool] | None:
    """Where `nonzero(size=)` or `compress(size=)` makes its padding, and if it is filled yet.

    `unique`, `argwhere`, `extract` and the set operations all index with one of those two.
    """
    name, params = eqn.primitive.name, eqn.params
    if name == "scatter-add" and _is_made_by(eqn, "nonzero"):  # 0.10
        return params["dimension_numbers"].scatter_dims_to_operand_dims[0], False
    if name == "call_hi_primitive" and type(params["_prim"]).__name__ == "Nonzero":
        return -1, len(eqn.invars) > 1
    if name == "jit" and params["name"] == "argsort" and _is_made_by(eqn, "compress"):
        return -1, True
    return None


def _is_made_by(eqn: JaxprEqn, function: str) -> bool:
    frames = equation_frames(eqn)
    return any(code.co_name == function and is_jax_file(code.co_filename) for code, _ in frames)


def failure_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """The frames and lines of `error`, innermost last.

    When a derivative rule fails, those that made the differentiated operation count as innermost.
    """
    frames = list(traceback.walk_tb(error.__traceback__))
    cause = error.__cause__
    if cause and type(cause).__name__ == "JaxStackTraceBeforeTransformation":
        return frames + list(traceback.walk_tb(cause.__traceback__))
    return frames + failure_frames(cause) if cause else frames


def transformed_equations(error: BaseException) -> list[JaxprEqn]:
    """The equations that JAX was transforming when it raised `error`, outermost first."""
    equations = [frame.f_locals.get("eqn") for frame in _library_frames(error)]
    return [eqn for eqn in reversed(equations) if isinstance(eqn, JaxprEqn)]


def _library_frames(error: BaseException) -> Iterator[FrameType]:
    """Those between `error` and the user's code, innermost first. JAX hides many of them."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    return itertools.takewhile(lambda frame: not is_user_file(frame.f_code.co_filename), frames)


@functools.cache
def cpu_devices(count: int) -> tuple[Any, ...]:
    """That many CPU devices to compile for. They are a client's own, so JAX's stay as they are."""
    client: Any = xla_client.make_cpu_client(num_devices=count)
    return tuple(client.devices())


def finish_registration(platform: str) -> None:
    """Give a plugin that came after JAX's start what the others got then: its partitioners."""
    bridge = sys.modules["jax._src.xla_bridge"]
    for callback in bridge._plugin_callbacks:
        callback(c_api=bridge._backend_factories[platform].c_api)


def device_list(devices: Iterable[Any]) -> Any:
    """Devices as a client's `compile` takes them."""
    return xla_client.DeviceList(tuple(devices))


def lower_for(
    traced: Any,
    platform: str,
    as_on_cpu: Iterable[Primitive],
    stand_ins: Mapping[Primitive, Callable[..., Any]],
) -> Any:
    """Lower what `jit(fn).trace` gave for a platform that need not be present.

    The primitives in `as_on_cpu` are lowered as for the CPU. JAX lowers a host callback only for a
    back end that is present, and it takes the same operands and sharding on all. A primitive's
    stand-in is a function of its results' types, its operands and its parameters.
    """

    def on_cpu(primitive: Primitive, context: Any, *operands: Any, **params: Any) -> Any:
        module = context.module_context.replace(
            platforms=("cpu",), backend=None, lowering_parameters=mlir.LoweringParameters()
        )
        inner = context.replace(module_context=module)
        results = mlir.lower_fun(functools.partial(primitive.bind, **params))(inner, *operands)
        if inner.tokens_out is not None:
            context.set_tokens_out(inner.tokens_out)
        return results

    def instead(fn: Callable[..., Any], context: Any, *operands: Any, **params: Any) -> Any:
        return mlir.lower_fun(functools.partial(fn, context.avals_out, **params))(
            context, *operands
        )

    rules: Any = (
        *((each, functools.partial(on_cpu, each)) for each in as_on_cpu),
        *((each, functools.partial(instead, fn)) for each, fn in stand_ins.items()),
    )
    parameters = mlir.LoweringParameters(override_lowering_rules=rules or None)
    return traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)


def parameter_places(lowered: Any) -> list[int]:
    """Which input each parameter of the program is. JAX drops those that are never used.

    The tokens of ordered effects and the captured arrays come first, with negative places.
    """
    lowering = lowered._lowering
    tokens = [-1] * len(lowering.compile_args["ordered_effects"])
    kept = sorted(lowering.compile_args["kept_var_idx"])
    return tokens + [place - len(lowering.const_args) for place in kept]


CUDNN_ATTENTION_BACKWARD = "dot_product_attention_bwd_wrapper"
CUDNN_ATTENTION = ("dot_product_attention_fwd_wrapper", CUDNN_ATTENTION_BACKWARD)


@contextlib.contextmanager
def assuming_gpu_libraries(capability: tuple[int, int] = (9, 0)) -> Iterator[None]:
    """Trace and lower for a GPU that is not there. JAX would ask the card, cuDNN and cuSolver."""

    def is_at_least(wanted: str) -> bool:
        return capability >= tuple(map(int, wanted.split(".")))

    attention = sys.modules["jax._src.cudnn.fused_attention_stablehlo"]
    answers = [
        (attention, "check_cudnn_version", lambda: 91200),
        (attention, "check_compute_capability", is_at_least),
        (sys.modules["jax._src.lax.linalg"], "cuda_versions", None),
    ]
    with _gpu_libraries_lock, contextlib.ExitStack() as undo:
        for module, name, answer in answers if jax.default_backend() != "gpu" else ():
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, answer)
        yield


_gpu_libraries_lock = threading.RLock()


def runs_on_host(eqn: JaxprEqn) -> bool:
    """Whether `compute_on` sends it to the host. 0.10 can say so in an equation's context too."""
    place = eqn.params.get("compute_type") or getattr(eqn.ctx, "compute_type", None)
    return bool(place == "device_host")


def has_only_a_cpu_handler(name: str) -> bool:
    """Whether this process knows a foreign call's handler for the CPU, and none for a GPU."""
    jax.devices("cpu")  # Handlers wait to be registered until their back end starts.
    on_gpus = (xla_client.custom_call_targets(platform) for platform in ("CUDA", "ROCM"))
    return name in xla_client.custom_call_targets("cpu") and not any(name in x for x in on_gpus)


def is_lapack_handler(name: str) -> bool:
    return any(name == each for each, *_ in lapack.registrations()["cpu"])
