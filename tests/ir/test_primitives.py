"""The table of primitives, against JAX's own list and against what the primitives really do."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

from jaxguard._core.body import Body
from jaxguard._ir import primitives
from jaxguard._ir.evaluator import bind
from jaxguard._ir.graph import Graph
from jaxguard._ir.links import Kept, Mixed, Move, New, Reduced, Regrouped, Shifted
from jaxguard._ir.primitives import Kind, links_of


def test_every_primitive_of_lax_is_in_the_table():
    public = [*vars(lax).values(), *vars(lax.linalg).values()]
    names = {each.name for each in public if isinstance(each, Primitive)}
    assert len(names) > 150
    assert names - primitives.TABLE.keys() == set()


def test_an_unknown_primitive_mixes_everything():
    strange = Primitive("strange")
    strange.def_abstract_eval(lambda x: x)
    (eqn,) = jax.make_jaxpr(strange.bind)(jnp.ones((2, 3))).eqns
    assert primitives.entry("strange").kind is Kind.UNKNOWN
    assert links_of(eqn) == [Mixed(0, a, b) for a in (0, 1) for b in (0, 1)]


def _pool(x):
    return lax.reduce_window(x, 0.0, lax.add, (1, 3), (1, 2), ((0, 0), (2, 1)), (1, 2), (1, 2))


def _convolve(x, w):
    return lax.conv_general_dilated(x, w, (2,), ((3, 1),), (2,), (3,), ("NWC", "WIO", "NCW"))


ROWS = np.array([2, 0, 2])
# The primitive, a function that uses it, the shapes of its operands, and whether links are exact.
CASES = [
    ("mul", lax.mul, [(3, 1), (3, 4)], True),
    ("broadcast_in_dim", lambda x: lax.broadcast_in_dim(x, (2, 3, 4), (0, 2)), [(1, 4)], True),
    ("transpose", lambda x: x.transpose(2, 0, 1), [(2, 3, 4)], True),
    ("squeeze", jnp.squeeze, [(2, 1, 3)], True),
    ("reshape", lambda x: x.reshape(2, 1, 2, 6), [(2, 3, 4)], True),
    ("reshape", lambda x: lax.reshape(x, (8, 3), (2, 0, 1)), [(2, 3, 4)], True),
    ("slice", lambda x: lax.slice(x, (0, 1), (3, 7), (1, 2)), [(3, 7)], True),
    ("rev", lambda x: lax.rev(x, (1,)), [(2, 5)], True),
    ("pad", lambda x: lax.pad(x, 0.0, [(0, 0, 0), (2, -1, 1)]), [(2, 4)], True),
    ("pad", lambda x: lax.pad(x, 0.0, [(1, -1, 0)]), [(4,)], True),
    ("tile", lambda x: lax.tile(x, (1, 3)), [(2, 2)], True),
    ("concatenate", lambda *xs: jnp.concatenate(xs, 1), [(2, 2), (2, 3)], True),
    ("split", lambda x: lax.split(x, (1, 3), 1), [(2, 4)], True),
    ("stack", lambda *xs: jnp.stack(xs, 1), [(2, 3), (2, 3)], True),
    ("unstack", lambda x: jnp.unstack(x, axis=1), [(2, 3, 2)], True),
    ("reduce_sum", lambda x: x.sum(1), [(2, 3, 4)], True),
    ("cumsum", lambda x: lax.cumsum(x, 1, reverse=True), [(2, 4)], True),
    ("reduce_window_sum", _pool, [(2, 5)], True),
    (
        "dot_general",
        lambda a, b: lax.dot_general(a, b, (((0,), (2,)), ((1,), (0,)))),
        [(4, 2, 3), (2, 5, 4)],
        True,
    ),
    ("conv_general_dilated", _convolve, [(2, 6, 2), (2, 2, 3)], False),
    ("sort", lambda x: lax.sort(x, 0), [(4, 3)], False),
    ("top_k", lambda x: lax.top_k(x, 2), [(3, 4)], False),
    (
        "triangular_solve",
        lambda a, b: lax.linalg.triangular_solve(a, b),
        [(2, 3, 3), (2, 2, 3)],
        False,
    ),
    ("fft", lambda x: lax.fft(x, "rfft", (4,)), [(2, 4)], False),
    ("dynamic_slice", lambda x: lax.dynamic_slice(x, (0, 2), (3, 2)), [(3, 5)], False),
    (
        "dynamic_update_slice",
        lambda x, y: lax.dynamic_update_slice(x, y, (0, 2)),
        [(3, 5), (3, 2)],
        False,
    ),
    ("gather", lambda x: x[:, ROWS], [(2, 4, 3)], False),
    ("gather", lambda x: jax.vmap(lambda row, i: row[i], (1, 0))(x, ROWS), [(4, 3)], False),
    ("scatter-add", lambda x, y: x.at[:, ROWS].add(y), [(2, 4), (2, 3)], False),
    (
        "scatter-add",
        lambda x, y: jax.vmap(lambda a, i, b: a.at[i].add(b))(x, ROWS, y),
        [(3, 4), (3,)],
        False,
    ),
]


def _allowed(links, operand, shape, result_shape, source, target):
    """Whether the links let one entry of the result read one entry of an operand."""
    for link in links:
        if isinstance(link, Move) and link.operand == operand:
            at = 0 if link.target is None else target[link.target]
            place, size = (
                (0, 1) if link.source is None else (source[link.source], shape[link.source])
            )
            if place not in link.reads(at, size):
                return False
        elif isinstance(link, Regrouped):
            sides = (source, shape, link.sources), (target, result_shape, link.targets)
            flat = {
                np.ravel_multi_index([at[i] for i in axes], [sizes[i] for i in axes])
                for at, sizes, axes in sides
            }
            if len(flat) > 1:
                return False
    return True


@pytest.mark.parametrize(("name", "fn", "shapes", "is_exact"), CASES, ids=[c[0] for c in CASES])
def test_links_agree_with_perturbing_each_entry(name, fn, shapes, is_exact):
    rng = np.random.default_rng(0)
    graph = Graph(Body.of(jax.make_jaxpr(fn)(*map(jnp.ones, shapes))))
    (operation,) = graph.named(name)
    operands = [
        rng.uniform(1, 2, x.shape).astype("f")
        if x.dtype == "float32"
        else np.full(x.shape, 1, x.dtype)
        for x in operation.inputs
    ]
    run = jax.jit(lambda *xs: bind(operation.eqn, xs))
    before = run(*operands)
    for result, old in enumerate(before):
        links = operation.links(result)
        assert links == links_of(operation.eqn, result)
        for operand, x in enumerate(operands):
            for source in np.ndindex(x.shape) if x.dtype == "float32" and x.shape else ():
                changed = [each.copy() for each in operands]
                changed[operand][source] += 5
                moved = np.asarray(run(*changed)[result]) != np.asarray(old)
                allowed = [
                    _allowed(links, operand, x.shape, old.shape, source, target)
                    for target in np.ndindex(old.shape)
                ]
                allowed = np.reshape(allowed, old.shape)
                assert not (moved & ~allowed).any()
                assert not is_exact or (moved == allowed).all()


def test_axes_of_a_mesh_are_linked_like_those_of_an_array():
    def on_shard(x):
        gathered = lax.all_gather(x, "data", axis=0, tiled=True)
        return lax.psum(x, "data") + lax.axis_index("data"), gathered

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    fn = jax.shard_map(on_shard, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    graph = Graph(Body.of(jax.make_jaxpr(fn)(jnp.ones((4, 3)))))

    def links(*names):
        return set(graph.named(*names)[0].links())

    assert links("shard") == {Regrouped(0, (0,), ("data", 0)), Kept(0, 1, 1)}
    assert (
        links("unshard") == links("all_gather") == {Regrouped(0, ("data", 0), (0,)), Kept(0, 1, 1)}
    )
    assert links(*primitives.SHARD_SUMS) == {Reduced(0, "data", None), Kept(0, 0, 0), Kept(0, 1, 1)}
    assert links("axis_index") == {New("data", varies=True)}
    assert graph.named("axis_index")[0].scope.mesh_axes == {"data": 2}


def test_symbolic_sizes_are_linked():
    (n,) = jax.export.symbolic_shape("n")
    spec = jax.ShapeDtypeStruct((n, 3, 4), "float32")
    merge, flip = jax.make_jaxpr(lambda x: lax.rev(x.reshape(-1, 4), (0,)))(spec).eqns
    assert links_of(merge) == [Regrouped(0, (0, 1), (0,)), Kept(0, 2, 1)]
    assert Shifted(0, 0, 0, start=3 * n - 1, step=-1) in links_of(flip)


def test_no_primitive_stands_in_two_rows():
    rows = itertools.chain.from_iterable(primitives._ROWS.values())
    assert sum(len(x.split() if isinstance(x, str) else x) for _, x in rows) == len(
        primitives.TABLE
    )
