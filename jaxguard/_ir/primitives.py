"""The table of primitives: what kind of operation each is, and what it does to axes.

Primitives go by name, because JAX's versions differ in which ones they have. The graph's own
operations (see `graph`) stand here too. What is not in the table is `UNKNOWN`: it mixes all axes,
and whoever meets it says so.
"""

import dataclasses
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from jax.extend.core import JaxprEqn

from jaxguard._core import versions
from jaxguard._core.markers import marker_p
from jaxguard._ir import axes
from jaxguard._ir.control import CONTROL_PRIMITIVES
from jaxguard._ir.links import Link


class Kind(Enum):
    IDENTITY = auto()
    """Each result is the operand at its place, perhaps placed or differentiated differently."""
    ELEMENTWISE = auto()
    LAYOUT = auto()
    """Entries move to places that the parameters fix."""
    REDUCTION = auto()
    """Entries along some axes are combined, also in windows, in prefixes or by sorting."""
    CONTRACTION = auto()
    """Sums of products, and the linear algebra that is made of them."""
    INDEXING = auto()
    """Entries move to places that an operand gives."""
    COLLECTIVE = auto()
    CONTROL = auto()
    RANDOM = auto()
    SOURCE = auto()
    """Its result comes from no operand."""
    EFFECT = auto()
    """It orders, prints or asserts, and computes nothing."""
    REFERENCE = auto()
    """It makes, reads or writes a mutable array."""
    FOREIGN = auto()
    """It runs code that is no jaxpr, or a jaxpr whose wiring is not known."""
    UNKNOWN = auto()


@dataclasses.dataclass(frozen=True)
class Entry:
    kind: Kind
    axis_rule: axes.AxisRule


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CAST = "convert_element_type"
ALIASES = _names(
    f"{marker_p.name} copy name optimization_barrier stage xla_metadata_value create_linear"
    " pvary preduced reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast"
    " vary_unreduced_cast_p"
    " announce_jaxpr nonbatchable nondifferentiable_backward nontraceable"  # Equinox's.
)
"""Identities that mean nothing to an analysis, so that the graph sees through them."""
PLACEMENTS = _names(
    "sharding_constraint reshard device_put layout_constraint relayout with_memory_space_constraint"
)
COMPARISONS = _names("eq ne lt le gt ge eq_to le_to lt_to")
SUMS = _names("add add_any sub")
BINARY = SUMS | COMPARISONS | _names("mul div rem pow max min atan2 atan2pi and or xor")
BINARY |= _names(
    "complex nextafter mulhi shift_left shift_right_logical shift_right_arithmetic"
    " igamma igammac igamma_grad_a polygamma zeta random_gamma_grad"
)
UNARY = _names(
    "neg abs sign square one_minus_square integer_pow sqrt rsqrt cbrt floor ceil round"
    " exp exp2 expm1 exp2m1 log log2 log1p log2p1 logistic erf erfc erf_inv lgamma digamma"
    " sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
    " sinpi cospi tanpi asinpi acospi atanpi bessel_i0e bessel_i1e"
    " not clz population_count is_finite real imag conj reduce_precision"
)
SCATTERS = _names("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
SHARD_SUMS = _names("psum psum_invariant unreduced_psum")
MATMULS = _names("dot_general conv_general_dilated ragged_dot_general")

_ROWS: Mapping[Kind, list[tuple[axes.AxisRule, str | frozenset[str]]]] = {
    Kind.IDENTITY: [(axes.identity, ALIASES | PLACEMENTS | {"stop_gradient"})],
    Kind.ELEMENTWISE: [
        (axes.elementwise, UNARY | BINARY),
        (axes.elementwise, f"{CAST} select_n clamp fma fmuladd polynomial Ldexp Frexp"),
        (axes.elementwise, "regularized_incomplete_beta"),
        (axes.elementwise, "tosa_rescale"),  # Ours.
        (axes.elementwise, "select_if_vmap"),  # Equinox's.
        (axes.leading, "bitcast_convert_type to_edtype from_edtype"),
    ],
    Kind.LAYOUT: [
        (axes.broadcast, "broadcast_in_dim"),
        (axes.transpose, "transpose"),
        (axes.squeeze, "squeeze"),
        (axes.reshape, "reshape"),
        (axes.slice_, "slice"),
        (axes.reverse, "rev"),
        (axes.pad, "pad"),
        (axes.tile, "tile"),
        (axes.concatenate, "concatenate"),
        (axes.split, "split"),
        (axes.stack, "stack"),
        (axes.unstack, "unstack"),
    ],
    Kind.REDUCTION: [
        (axes.reduction, "reduce reduce_sum reduce_prod reduce_max reduce_min argmax argmin"),
        (axes.reduction, "reduce_and reduce_or reduce_xor"),
        (axes.cumulative, "cumsum cumprod cummax cummin cumlogsumexp"),
        (axes.window, "reduce_window reduce_window_sum reduce_window_max reduce_window_min"),
        (axes.window, "select_and_gather_add"),
        (axes.spread_windows, "select_and_scatter select_and_scatter_add"),
        (axes.mixing("dimension"), "sort"),
        (axes.mixing("axis"), "top_k"),
        (axes.mixing("reduction_dimension"), "approx_top_k"),
        (axes.unknown, "Nonzero SearchSorted"),
        (axes.unknown, "unvmap_all unvmap_any unvmap_max"),  # Equinox's.
    ],
    Kind.CONTRACTION: [
        (axes.dot, "dot_general"),
        (axes.convolution, "conv_general_dilated"),
        (axes.fourier, "fft"),
        (axes.trailing(2), "cholesky cholesky_update eig eigh geqp3 geqrf hessenberg lu ormqr qr"),
        (axes.trailing(2), "householder_product schur svd symmetric_product triangular_solve"),
        (axes.trailing(2), "tridiagonal"),
        (axes.trailing(1), "tridiagonal_solve lu_pivots_to_permutation"),
        # A solve is judged by what it promises, however its jaxprs get there.
        (axes.unknown, "linear_solve"),  # Lineax's.
        (axes.unknown, "custom_linear_solve CustomRoot Einsum ragged_dot_general scaled_dot"),
    ],
    Kind.INDEXING: [
        (axes.dynamic_slice, "dynamic_slice"),
        (axes.dynamic_update_slice, "dynamic_update_slice"),
        (axes.gather, "gather"),
        (axes.scatter, SCATTERS),
        (axes.unknown, "maybe_set"),  # Equinox's.
    ],
    Kind.COLLECTIVE: [
        (axes.reduction, SHARD_SUMS | _names("pmax pmin pxor unreduced_pmax unreduced_pmin")),
        (axes.all_gather, "all_gather all_gather_invariant all_gather_reduced"),
        (axes.reduce_scatter, "reduce_scatter unreduced_reduce_scatter pmax_scatter pmin_scatter"),
        (axes.all_to_all, "all_to_all"),
        (axes.permute_shards, "ppermute pbroadcast"),
        (axes.axis_index, "axis_index"),
        (axes.unknown, "ragged_all_to_all psend precv"),
    ],
    Kind.CONTROL: [
        (axes.unknown, CONTROL_PRIMITIVES | {"call"}),
        (axes.elementwise, "carry exit merge"),
        (axes.scan_in, "scan_in"),
        (axes.scan_out, "scan_out"),
        (axes.across_shards, "shard unshard"),
    ],
    Kind.RANDOM: [
        (axes.leading, "random_seed random_split random_fold_in random_clone random_bits raw_bits"),
        (axes.leading, "random_wrap random_unwrap random_gamma"),
        (axes.elementwise, "threefry2x32 threefry4x32 philox2x32 philox4x32"),
        (axes.unknown, "rng_bit_generator rng_uniform random_poisson"),
    ],
    Kind.SOURCE: [
        (axes.iota, "iota"),
        (axes.generated, "input constant empty empty2 iota_2x32_shape platform_index"),
        (axes.generated, "dim_as_value dimension_size"),
    ],
    Kind.EFFECT: [
        (axes.unknown, "create_token after_all debug_callback debug_print inspect_sharding"),
        (axes.unknown, "check shape_assertion dce_sink"),
    ],
    Kind.REFERENCE: [
        (axes.unknown, "new_ref empty_ref free_ref freeze get swap addupdate accum_grad_in_ref"),
        (axes.unknown, "overwritten"),
    ],
    Kind.FOREIGN: [
        (axes.unknown, "pure_callback io_callback buffer_callback ffi_call call_exported"),
        (axes.unknown, "pallas_call custom_partitioning linear_call custom_lin run_state"),
    ],
}

TABLE: Mapping[str, Entry] = {
    name: Entry(kind, rule)
    for kind, rows in _ROWS.items()
    for rule, names in rows
    for name in (names.split() if isinstance(names, str) else names)
}
_UNKNOWN = Entry(Kind.UNKNOWN, axes.unknown)


def entry(name: str) -> Entry:
    return TABLE.get(name, _UNKNOWN)


def of_kind(*kinds: Kind) -> frozenset[str]:
    """The names of all primitives of these kinds."""
    return frozenset(name for name, each in TABLE.items() if each.kind in kinds)


IDENTITIES = of_kind(Kind.IDENTITY)
ELEMENTWISE = frozenset(
    name for name in of_kind(Kind.ELEMENTWISE) if TABLE[name].axis_rule is axes.elementwise
)
"""Those whose operands and results all have the same axes."""


def links_of(eqn: JaxprEqn, result: int = 0) -> list[Link]:
    """How the axes of the operands of `eqn` become those of one of its results."""
    operands = [shape_of(atom) for atom in eqn.invars]
    params, shape = versions.primitive_params(eqn), shape_of(eqn.outvars[result])
    rule = entry(versions.primitive_name(eqn)).axis_rule
    return list(rule(axes.Application(params, operands, shape, result)))


def shape_of(atom: Any) -> axes.Shape:
    """The shape of a variable or a literal. A token has none."""
    return tuple(getattr(atom.aval, "shape", ()))
