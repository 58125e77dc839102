"""Tracebacks, and the names of JAX's own functions in them."""

import functools
import itertools
import traceback
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import TypeAlias

from jax.extend.core import (
    JaxprEqn,
)

from jaxguard._core.files import is_jax_file, is_user_file

Frame: TypeAlias = tuple[CodeType, int]
"""A function's code, and the bytecode offset that it had reached."""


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
BERNOULLI, GUMBEL = "_bernoulli", "_gumbel"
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
