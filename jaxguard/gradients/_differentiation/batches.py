"""Cutting a batch into microbatches, and what the loss function's jaxpr says about that."""

import dataclasses
import functools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxguard._core.body import Body
from jaxguard._core.errors import raise_findings, refusal
from jaxguard._core.findings import Finding
from jaxguard._core.kinds import GradientKind
from jaxguard._core.paths import named_leaves
from jaxguard._ir import primitives
from jaxguard._ir.graph import Graph, reach
from jaxguard._ir.nodes import Value
from jaxguard.gradients._devices import (
    sharded_like,
    sharding_of,
)
from jaxguard.gradients._differentiation.losses import Counter, counter
from jaxguard.gradients._differentiation.objective import (
    Objective,
)
from jaxguard.gradients._differentiation.separability import BatchDependence, Form, Separability
from jaxguard.gradients._leaves import PyTree, dtype_of
from jaxguard.gradients._models import Variables

_KEY_WORDS = (2, 4)  # Of a threefry key, and of an rbg key.
_KINDS_THAT_MOVE = primitives.Kind.IDENTITY, primitives.Kind.LAYOUT, primitives.Kind.INDEXING
_MOVES = primitives.of_kind(*_KINDS_THAT_MOVE) | {"scan_in", "carry", "exit", "shard"}

ROW_MEAN = "mean over rows"


@dataclasses.dataclass(frozen=True)
class BatchArguments:
    """A call's arguments after the parameters, as leaves.

    Attributes:
        row_places: The positions of the leaves that have a batch axis.
        key_places: Those of the shared leaves that are random keys, or by their dtype may be.
    """

    leaves: list[Any]
    treedef: Any
    names: list[str]
    row_places: list[int]
    key_places: list[int]

    @classmethod
    def of(
        cls, args: tuple[PyTree, ...], kwargs: Mapping[str, Any], keys: Container[int] = ()
    ) -> "BatchArguments":
        """`keys` are the places of positional arrays that are shared all the same."""
        leaves, treedef = jax.tree.flatten((args, kwargs))
        positional = named_leaves(args, "batch")
        names = [path for path, _ in (*positional, *named_leaves(kwargs, "keywords"))]
        row_places = [index for index, (_, x) in enumerate(positional) if _has_rows(x)]
        row_places = [index for index in row_places if index not in keys]
        lengths = {leaves[index].shape[0] for index in row_places}
        if len(lengths) != 1 or 0 in lengths:
            found = ", ".join(f"{names[i]} has {leaves[i].shape[0]}" for i in row_places)
            raise ValueError(
                "microbatched cuts the arrays that follow the parameters along their first axis, "
                "so they need the same number of rows, at least one, but "
                f"{found or 'there are none'}. Pass what is shared by all microbatches as a "
                "keyword, and a random key as key="
            )
        shared = (index for index in range(len(leaves)) if index not in row_places)
        return cls(
            leaves, treedef, names, row_places, [i for i in shared if _may_be_key(leaves[i])]
        )

    def __len__(self) -> int:
        return int(self.rows[0].shape[0])

    @property
    def rows(self) -> list[jax.Array]:
        return [jnp.asarray(self.leaves[index]) for index in self.row_places]

    @property
    def keys(self) -> list[Any]:
        return [self.leaves[index] for index in self.key_places]

    def arguments(self, rows: Sequence[Any], keys: Sequence[Any]) -> tuple[Any, Any]:
        """The positional and keyword arguments, with other rows and keys."""
        leaves = list(self.leaves)
        for index, x in zip([*self.row_places, *self.key_places], [*rows, *keys], strict=True):
            leaves[index] = x
        args, kwargs = jax.tree.unflatten(self.treedef, leaves)
        return args, kwargs


def key_implementation(value: Value, name: str) -> Any:
    """What names the generator whose key an input is, or `None` if it is data.

    `jax.random.PRNGKey` gives plain integers, so only their use tells them from data.
    """
    if _is_typed_key(value):
        return value.dtype

    def moved(x: Value) -> Iterator[Value]:
        return (user for user in x.users if user.op in _MOVES and user.dtype == value.dtype)

    places = set(reach([value], moved))
    uses = [user for x in places for user in x.users if user not in places and user.is_live]
    wrapped = [user for user in uses if user.op == "random_wrap"]
    if wrapped and len(wrapped) < len(uses):
        raise refusal(
            GradientKind.INSEPARABLE_BATCH,
            f"{name} is used both as a random key and as data",
            "pass the key on its own, as jax.random.key(seed)",
        )
    return wrapped[0].params["impl"] if wrapped else None


def own_key(key: Any, implementation: Any, index: Any) -> Any:
    """Microbatch `index`'s version of each key in an array."""
    if implementation is None:
        return key
    if not _is_typed_key(key):
        typed = jax.random.wrap_key_data(key, impl=implementation)
        return jax.random.key_data(own_key(typed, implementation, index))
    folded = jax.vmap(jax.random.fold_in, (0, None))(key.ravel(), index)
    return folded.reshape(key.shape)


def stacked(x: jax.Array, start: int, count: int, size: int) -> jax.Array:
    """`count` microbatches of `size` rows from `start` on, each spread over devices like `x`."""
    sharding, shape = jax.typeof(x).sharding, (count, size, *x.shape[1:])
    names, *rest = sharding.spec
    rows = slice(start, start + count * size)
    if names:
        whole = jax.reshard(x, sharding.update(spec=PartitionSpec(None, *rest)))
        devices = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))
        spec = PartitionSpec(None, None if size % devices else names, *rest)
        return jax.reshard(whole[rows].reshape(shape), sharding.update(spec=spec))  # type: ignore[no-any-return]
    if not sharding.mesh.are_all_axes_auto or sharding.mesh.empty or _is_typed_key(x):
        return x[rows].reshape(shape)
    # Left alone, every device would work on every row. Rows that are dealt out in turn keep their
    # sharding, so take it from those.
    replicated = NamedSharding(sharding_of(x).mesh, PartitionSpec())
    whole = lax.with_sharding_constraint(x[rows].reshape(shape), replicated)
    return sharded_like(whole, x[rows].reshape(size, count, *x.shape[1:]).swapaxes(0, 1))


def _has_rows(x: Any) -> bool:
    return dtype_of(x) is not None and jnp.ndim(x) > 0


def _is_typed_key(x: Any) -> bool:
    return bool(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key))


def _may_be_key(x: Any) -> bool:
    return (
        dtype_of(x) is not None
        and hasattr(x, "dtype")
        and (_is_typed_key(x) or x.dtype == "uint32")
    )


def read_batch(objective: Objective, size: int) -> tuple[BatchArguments, "BatchReading"]:
    """The loss function's arguments as a batch. A raw key among them is known by its use."""
    args, kwargs = objective.model.args, objective.model.kwargs
    arrays = {i: x for i, x in enumerate(jax.tree.leaves(args)) if _has_rows(x)}
    raw = {i for i, x in arrays.items() if x.dtype == "uint32" and x.shape[-1] in _KEY_WORDS}
    lengths = {len(x) for i, x in arrays.items() if i not in raw}
    unlike = {i for i in raw if lengths and len(arrays[i]) not in lengths}
    # A batch may have as many rows as a key has words. Taken whole, it can be traced either way.
    unclear = {i for i in raw - unlike if lengths and arrays[i].ndim == 1}
    keys = unlike
    if unclear:
        whole = BatchArguments.of(args, kwargs, unlike | unclear)
        keys = unlike | (unclear - BatchReading(objective, whole, len(whole)).data_places)

    batch = BatchArguments.of(args, kwargs, keys)
    reading = BatchReading(objective, batch, min(size, len(batch)))
    if data := unlike & reading.data_places:
        BatchArguments.of(args, kwargs, keys - data)  # It names the arrays whose lengths differ.
    return batch, reading


class BatchReading:
    """What the loss function's jaxpr says about cutting its batch.

    Attributes:
        generators: For each of the batch's possible keys, the generator that it is a key of.
        data_places: The places of those that are used, but not as keys.
    """

    def __init__(self, objective: Objective, batch: BatchArguments, size: int) -> None:
        self._objective, self._batch, self.size = objective, batch, size
        self._graph, self._aux = self._traced(size)
        keys = self._graph.inputs[: len(batch.key_places)]
        names = [batch.names[index] for index in batch.key_places]
        self.generators = list(map(key_implementation, keys, names))
        uses = zip(batch.key_places, keys, self.generators, strict=True)
        self.data_places = {i for i, key, generator in uses if key.is_live and generator is None}

    def _traced(self, rows: int) -> tuple[Graph, PyTree]:
        """The graph from the keys, rows, changing variables and parameters to the loss and aux."""
        objective, batch = self._objective, self._batch

        def forward(keys: Any, rows: Any, held: Variables, free: Any) -> tuple[Any, PyTree]:
            return objective.evaluate(free, held, *batch.arguments(rows, keys))[:2]

        shapes = [
            jax.eval_shape(functools.partial(_resized, size=self.size, rows=rows), x)
            for x in batch.rows
        ]
        trace = jax.make_jaxpr(forward, return_shape=True)
        closed, (_, aux) = trace(batch.keys, shapes, objective.model.held, objective.free_leaves)
        return Graph(Body.of(closed)), aux

    @functools.cached_property
    def _compared(self) -> tuple[Graph, Separability] | None:
        """`None` if the function cannot be traced alike on another number of rows."""
        try:
            # JAX leaves out some operations on an axis of one.
            small = self._graph if self.size > 1 else self._traced(2)[0]
            large, _ = self._traced(2 * max(self.size, 2))
        except Exception:  # It ran on a microbatch, so it only has that size built in.
            return None
        analysis = Separability.of(small, large)
        return None if analysis is None else (small, analysis)

    def _result(self, place: int) -> tuple[BatchDependence, int]:
        """How the loss, or a leaf of the aux after it, depends on the batch; and its axis."""
        if self._compared is None:
            return BatchDependence(Form.OTHER), 0
        graph, analysis = self._compared
        value = graph.outputs[place]
        return analysis[value], [*analysis.batch_axes(value), 0][0]

    def own_count(self) -> Counter | None:
        """What gives a microbatch's weight, if the loss is divided by a count of its rows."""
        if self.size == len(self._batch) or self._compared is None:
            return None
        (graph, analysis), (loss, _) = self._compared, self._result(0)
        if loss.form is not Form.RATIO:
            return None
        count, first = analysis.counts[loss.count], len(self._batch.key_places)
        rows = graph.inputs[first : first + len(self._batch.row_places)]
        return counter(count, analysis[count].degree, rows)

    def is_loss_a_sum(self) -> bool:
        """If not, it is a mean over the rows. Anything else is refused."""
        if self.size == len(self._batch):
            return False
        loss, _ = self._result(0)
        if loss.combination in ("mean", "sum", "first"):
            return loss.combination == "sum"
        problem = "the loss is not plainly a mean or a sum over the batch's rows"
        if loss.form is Form.RATIO:
            problem = "the loss is divided by a count that differs between microbatches"
        raise refusal(
            GradientKind.INSEPARABLE_BATCH,
            f"{problem}, so the mean of their losses would not be the batch's",
            "say what it is a mean over, as in weight=lambda batch: batch['mask'].sum(). To "
            "average the microbatches all the same, pass weight=lambda *batch: 1",
        )

    def require_mean(self) -> None:
        """Refuse a weight for a loss that is a sum over the rows, and so a mean over nothing."""
        if self.size < len(self._batch) and self._result(0)[0].combination == "sum":
            raise refusal(
                GradientKind.INSEPARABLE_BATCH,
                "the loss is a sum over the batch's rows, but weight= says that it is a mean",
                "divide the loss by its count, or leave weight= out to get the whole batch's sum",
            )

    def aux_choices(self, wanted: PyTree, is_weighted: bool) -> list[tuple[str, int]]:
        """For each leaf of the aux, how it is combined, and along which axis if it is joined."""
        choices = jax.tree.leaves(
            jax.tree.broadcast("auto" if wanted is None else wanted, self._aux)
        )
        names = [path for path, _ in named_leaves(self._aux, "aux")]
        results, findings = [], []
        for place, (name, choice) in enumerate(zip(names, choices, strict=True), 1):
            if choice in ("auto", "concatenate") and self.size == len(self._batch):
                results.append(("first", 0))
            elif choice not in ("auto", "concatenate"):
                results.append((choice, 0))
            elif choice == "concatenate":
                results.append((choice, self._result(place)[1]))
            elif found := self._combination(place, is_weighted):
                results.append((found, self._result(place)[1]))
            else:
                findings.append(
                    Finding(
                        kind=GradientKind.INSEPARABLE_BATCH,
                        message=f"the microbatches' values of {name} do not give the whole batch's",
                        path=name,
                        source=self._graph.outputs[place].source,
                        help='return the sums that it is made of, or choose, as with aux="mean"',
                    )
                )
        raise_findings(findings)
        return results

    def _combination(self, place: int, is_weighted: bool) -> str | None:
        value, loss = self._result(place)[0], self._result(0)[0]
        if self._compared and self._compared[0].outputs[place] in self._by_own_statistics:
            return None
        # The weight is the loss's count, so it serves whatever is divided by the same.
        if is_weighted and value.form is Form.RATIO and value.count == loss.count:
            return "mean"
        if is_weighted and self._graph.outputs[place] is self._graph.outputs[0]:
            return "mean"
        return ROW_MEAN if value.combination == "mean" else value.combination

    @functools.cached_property
    def _by_own_statistics(self) -> set[Value]:
        """The values that differ from the batch's since they use a microbatch's mean or maximum.

        A model that normalizes by microbatch does have these outputs. But the statistics of its
        normalized rows, such as a variance, are not the whole batch's.
        """
        assert self._compared is not None
        graph, analysis = self._compared

        def later(value: Value) -> list[Value]:
            return value.users

        def has_rows(value: Value) -> bool:
            return bool(analysis.batch_axes(value))

        of_the_loss = set(reach(graph.outputs[:1], lambda value: value.inputs))
        live = (value for value in reach(graph.outputs, lambda value: value.inputs))
        uses = [x for x in live if has_rows(x) and any(map(analysis.is_statistic, x.inputs))]
        foreign = [
            x for x in uses if not all(y in of_the_loss for y in x.inputs if not has_rows(y))
        ]
        normalized = of_the_loss.intersection(reach(uses, later))
        statistics = [x for x in normalized if x.shape and analysis.is_statistic(x)]
        summaries = reach(statistics, lambda value: [x for x in value.users if not has_rows(x)])
        return {*reach(foreign, later), *summaries} - {graph.outputs[0]}

    def require_own_draws(self) -> None:
        """Refuse noise for each row that would be the same in every microbatch."""
        if self.size == len(self._batch) or not self._repeated_draws(self._graph):
            return
        graph, analysis = self._compared or (self._graph, None)
        for draw in self._repeated_draws(graph):
            if analysis and analysis.batch_axes(draw):
                finding = Finding(
                    kind=GradientKind.INSEPARABLE_BATCH,
                    message="every microbatch would draw these same random numbers for its rows",
                    source=draw.source,
                    help="make the key outside the loss function, and pass it as a keyword",
                )
                raise_findings([finding])

    def _repeated_draws(self, graph: Graph) -> list[Any]:
        draws = [draw for draw in graph.values("random_bits") if draw.is_live]
        keys = zip(graph.inputs, self.generators, strict=False)
        changing = [key for key, generator in keys if generator is not None]
        changing += graph.inputs[
            len(self.generators) : len(graph.inputs) - len(self._objective.free)
        ]
        reached = set(reach(changing, lambda value: value.users)) if draws else set()
        return [draw for draw in draws if draw not in reached]


def _resized(x: jax.Array, size: int, rows: int) -> jax.Array:
    """An array like a microbatch of `x` of this `size`, but with this many rows."""
    return jnp.zeros_like(stacked(x, 0, 1, size)[0], shape=(rows, *x.shape[1:]))
