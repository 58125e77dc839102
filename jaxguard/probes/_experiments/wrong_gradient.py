"""Hold each derivative rule of the user's against the derivative of its own function.

Each rule is tested alone, on the arguments that the step gives it. The test is traced in beside the
call, so it holds under `vmap`, in loops and with whatever the function closes over. A finite
difference must side with autodiff before the rule is called wrong.
"""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from jaxguard._core import markers, versions
from jaxguard._core.body import Body
from jaxguard._core.findings import Source
from jaxguard._core.kinds import ProbeKind
from jaxguard._core.paths import leaf_path, named_arguments
from jaxguard._core.source import function_source
from jaxguard._ir import primitives
from jaxguard._ir.control import walk
from jaxguard._ir.graph import Graph
from jaxguard._ir.obstacles import without_dead_code
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._checking import observing
from jaxguard.probes._changes import SEED
from jaxguard.probes._custom_rules import CustomCall, catching, may_have_custom_rules
from jaxguard.probes._findings import Measured, NotApplicableError, percent
from jaxguard.probes._lockstep import Lockstep
from jaxguard.probes._subject import Inputs, Subject, real_array
from jaxguard.probes._tapping import CALLBACKS

Arrays = list[Any]

_NO_RULE = "it has no derivative rule of your own"
_TOLERANCE = 0.03
_LOOSE_TOLERANCE = 0.25  # For a solver that stops early, and a rule that rounds what it saves.
_CALLS_TESTED = 2  # Of one rule on the same shapes: the layers of a model would repeat it.
_NUDGE = 3e-3
_STEPS = frozenset({"round", "floor", "ceil", "sign", "argmax", "argmin", "bitcast_convert_type"})
_LIMITS = frozenset({"max", "min", "clamp"})
_KINKS = _LIMITS | {"select_n", "abs", "reduce_max", "top_k"} | ops.COMPARISONS
_LOOPS = frozenset({"scan", "while"})
_COLLECTIVES = primitives.of_kind(primitives.Kind.COLLECTIVE)


class _Sums(NamedTuple):
    """What a test measures for one argument. Each adds up over calls, loops and `vmap`."""

    gap: Any
    """The squares of the rule's gradient less the true one."""
    true: Any
    rule: Any
    excess: Any
    """The squares of that by which the rule's is larger."""
    agreeing: Any
    """How many entries agree, less a quarter of all."""
    nonlinear: Any
    """The squares of what the rule does other than in proportion to its cotangent."""
    not_identity: Any
    not_passed_on: Any
    """The squares of the rule's gradient less the cotangent that it was given."""
    disputed: Any
    """How far the rule and autodiff are apart along one direction."""
    doubt: Any
    """How far a finite difference is from autodiff there."""


@dataclasses.dataclass(frozen=True)
class _Test(markers.Tag):
    """Marks the `_Sums` of one argument, and says what the jaxprs of both sides hold."""

    outlives_result: ClassVar[bool] = True
    argument: str
    rule: Source
    source: Source
    operation: str | None
    tolerance: float
    may_pass_on: bool
    has_limit: bool


def run(subject: Subject) -> tuple[str, list[Measured]]:
    if not may_have_custom_rules(subject.graph):
        raise NotApplicableError(_NO_RULE)
    tester = _Tester()
    # The new key makes jits trace their bodies again. They are parts of the step, so none is
    # checked by itself.
    unchecked = observing(contextlib.nullcontext())
    with markers.listening(_Test, key=object()), catching(tester), unchecked:
        traced = subject.trace_again()
    if tester.failure and not tester.tested:
        raise tester.failure
    if not tester.tested:
        has_rules = "its rules are for steps, collectives or callbacks"
        raise NotApplicableError(has_rules if tester.calls else _NO_RULE)

    def measure(inputs: Inputs) -> list[Any]:
        reader = _Reader(True)
        reader.start(traced.body, inputs)
        tests.extend(test for test, _ in reader.kept)
        return list(reader.kept.values())

    tests: list[_Test] = []
    totals: dict[_Test, Any] = collections.defaultdict(float)
    given = list(map(real_array, traced.inputs, traced.input_paths))
    measured = jax.device_get(jax.jit(measure)(given))
    for test, sums in zip(tests, measured, strict=True):
        totals[test] += sums.astype(float)
    findings: dict[Source, Measured] = {}
    for test, sums in totals.items():
        if _is_wrong(test, _Sums(*sums)):
            findings.setdefault(test.source, _finding(test, _Sums(*sums)))
    count = len(tester.tested)
    return f"{count} rule{'s' * (count > 1)} held against autodiff", list(findings.values())


class _Reader(Lockstep):
    """Keeps what each test's marker holds."""

    def equation(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if eqn.primitive is markers.marker_p and isinstance(eqn.params["tag"], _Test):
            (mapped,), ((sums,),) = eqn.params["mapped"], operands
            self.keep((eqn.params["tag"], self.site(eqn)), jnp.nansum(sums, axis=mapped))
        return super().equation(eqn, operands)

    @property
    def kept(self) -> dict[Any, Any]:
        stacked = super().kept
        return {k: jnp.nansum(v.reshape(-1, len(_Sums._fields)), 0) for k, v in stacked.items()}


class _Tester:
    """Traces a test beside each call that it hears of."""

    def __init__(self) -> None:
        self.calls: collections.Counter[Hashable] = collections.Counter()
        self.tested: set[Source] = set()
        self.failure: Exception | None = None

    def __call__(self, call: CustomCall) -> None:
        shapes = tuple(getattr(leaf, "shape", None) for leaf in jax.tree.leaves(call.args))
        self.calls[call.rule, shapes] += 1
        if self.calls[call.rule, shapes] > _CALLS_TESTED:
            return
        try:
            tests = _RuleAgainstAutodiff(call).tests()
        except Exception as error:  # A rule may refuse arguments that the step never perturbs.
            self.failure = error
            return
        for test, sums in tests:
            markers.mark(lax.stop_gradient(jnp.stack(sums)), test)
            self.tested.add(call.rule)


class _RuleAgainstAutodiff:
    """A call as two functions of its float arguments: with the rule, and without."""

    def __init__(self, call: CustomCall) -> None:
        self.call = call
        flat, self.structure = jax.tree.flatten_with_path(call.args)
        self.keys = [keys for keys, _ in flat]
        self.leaves = [lax.stop_gradient(x) if _is_float(x) else x for _, x in flat]
        static = call.function.nondiff_argnums
        self.places = [
            i for i, (keys, x) in enumerate(flat) if _is_float(x) and keys[0].idx not in static
        ]

    def _of_floats(self, fn: Callable[..., Any]) -> Callable[[Arrays], Arrays]:
        def flat(arrays: Arrays) -> Arrays:
            given = dict(zip(self.places, arrays, strict=True))
            leaves = [given.get(i, leaf) for i, leaf in enumerate(self.leaves)]
            results = fn(*jax.tree.unflatten(self.structure, leaves), **self.call.kwargs)
            return list(filter(_is_float, jax.tree.leaves(results)))

        return flat

    def tests(self) -> list[tuple[_Test, _Sums]]:
        plain, custom = map(self._of_floats, (self.call.function.fun, self.call.function))
        given = [self.leaves[i] for i in self.places]
        function = Body.of(jax.make_jaxpr(plain)(given))
        own = _primitives(function)
        # A rule for a step is a stand-in by its nature, and one for a collective moves a sum.
        if not given or own & (_STEPS | _COLLECTIVES | CALLBACKS) or _has_a_jump(Graph(function)):
            return []

        # Zeros and ties lie on kinks, where any rule is right.
        arrays = [x + _NUDGE * _scale(x) * _noise(x, i) for i, x in enumerate(given)]
        cotangents = [_noise(y, len(given) + i) for i, y in enumerate(plain(arrays))]
        rule = Body.of(jax.make_jaxpr(lambda *xs: _pulled(custom, *xs))(arrays, cotangents))
        in_rule = _primitives(rule)
        if in_rule & (_COLLECTIVES | CALLBACKS):
            return []
        # A rule may ignore a result that is only for show, such as a statistic.
        _, is_read = dce_jaxpr(rule.jaxpr, [True] * len(arrays))
        is_read = is_read[len(given) :]
        # One that reads none has forgotten the chain rule. A loss's cotangent may really be 1.
        is_deaf = not any(is_read) and all(y.size > 1 for y in cotangents)
        if not is_deaf:
            cotangents = [y * read for y, read in zip(cotangents, is_read, strict=True)]

        by_rule = _pulled(custom, arrays, cotangents)
        reversed_ = _pulled(custom, arrays, [-1024 * y for y in cotangents])
        truths = [None] * len(given) if "while" in own else _pulled(plain, arrays, cotangents)
        is_loose = (own | in_rule) & _LOOPS or in_rule & {"round", "floor"}
        found = []
        for i, made in enumerate(Graph(rule).outputs):
            test = _Test(
                argument=self._name(i),
                rule=self.call.rule,
                source=_line_in(self.call.rule, place(made)["source"]),
                operation=made.op,
                tolerance=_LOOSE_TOLERANCE if is_loose else _TOLERANCE,
                may_pass_on=len(given) == 1 or bool(own & _KINKS),
                has_limit=bool((in_rule - own) & _LIMITS),
            )
            rescaled = by_rule[i] if is_deaf else reversed_[i] / -1024
            gradients = _RivalGradients(by_rule[i], rescaled, truths[i])
            found.append((test, _measure(plain, arrays, i, given[i], cotangents, gradients)))
        return found

    def _name(self, i: int) -> str:
        if function_source(self.call.function.fun) is None:  # A library has packed the arguments.
            return "an argument"
        first, *rest = self.keys[self.places[i]]
        name, _ = named_arguments(self.call.function.fun, self.call.args, {})[first.idx]
        return leaf_path(name, tuple(rest))


class _RivalGradients(NamedTuple):
    """Those of one argument. Autodiff gives none backwards through a `while`."""

    rule: Any
    rescaled: Any
    true: Any


def _measure(
    plain: Callable[[Arrays], Arrays],
    arrays: Arrays,
    i: int,
    given: Any,
    cotangents: Arrays,
    gradients: _RivalGradients,
) -> _Sums:
    rule, rescaled, true = gradients
    reference = jnp.zeros_like(rule) if true is None else true
    if given.ndim >= 2 and given.shape[-1] == given.shape[-2]:
        # Only the symmetric part of a symmetric matrix's gradient is defined.
        is_symmetric = jnp.allclose(given, given.mT)
        rule, rescaled, reference = (
            jnp.where(is_symmetric, (x + x.mT) / 2, x) for x in (rule, rescaled, reference)
        )
    # Where the function is flat or has no derivative, a rule is free to stand in for it.
    counts = jnp.isfinite(reference) & jnp.isfinite(rule) & ((reference != 0) | (true is None))

    def squares(x: Any) -> Any:
        return jnp.sum(jnp.square(jnp.where(counts, x, 0).astype(jnp.float32)))

    def along(step: Any) -> Arrays:
        return plain([x + step if j == i else x for j, x in enumerate(arrays)])

    def weighed(results: Arrays) -> Any:
        return sum(map(_dot, results, cotangents))

    reach = _NUDGE * (abs(arrays[i]) + _scale(given) / 10)
    direction = jnp.where(counts, jnp.sign(reference - rule) * reach, 0).astype(given.dtype)
    halves = [(a - b) / 2 for a, b in zip(along(direction), along(-direction), strict=True)]
    by_rule = _dot(jnp.where(counts, rule, 0), direction)
    if true is None:
        by_autodiff = weighed(jax.jvp(along, (jnp.zeros_like(direction),), (direction,))[1])
        gap, size, claimed = (by_rule - by_autodiff) ** 2, by_autodiff**2, by_rule**2
    else:
        by_autodiff = _dot(jnp.where(counts, reference, 0), direction)
        gap, size, claimed = squares(rule - reference), squares(reference), squares(rule)

    alike = [y for y in cotangents if y.shape == rule.shape]

    def nearest(distance: Callable[[Any], Any]) -> Any:
        return jnp.min(jnp.array([1e30, *(squares(distance(y)) for y in alike)]))

    return _Sums(
        gap=gap,
        true=size,
        rule=claimed,
        excess=squares(jnp.maximum(abs(rule) - abs(reference), 0)),
        agreeing=jnp.sum(counts * ((abs(rule - reference) < 1e-3 * abs(reference)) - 0.25)),
        nonlinear=squares(rescaled - rule) / (squares(rule) + 1e-30) * claimed,
        not_identity=nearest(lambda y: reference - y),
        not_passed_on=nearest(lambda y: jnp.where(rule == 0, 0, rule - y)),
        disputed=abs(by_rule - by_autodiff),
        doubt=jnp.nan_to_num(abs(weighed(halves) - by_autodiff), nan=1e30),
    )


def _is_wrong(test: _Test, sums: _Sums) -> bool:
    if not sums.gap > test.tolerance**2 * sums.true or sums.doubt > sums.disputed / 4:
        return False
    slight = 1e-4
    is_bounded = sums.excess < slight * sums.rule or sums.agreeing > 0
    meant = (
        not sums.rule,  # It stops the gradient.
        sums.true < slight**2 * sums.rule,  # It stands in for a function that is flat.
        sums.not_identity < slight * sums.true,  # It reverses or scales what passes through.
        sums.nonlinear > slight * sums.rule,  # It clips, normalises or filters its cotangent.
        test.may_pass_on and sums.not_passed_on < slight * sums.rule,  # Straight through.
        test.has_limit and is_bounded,  # It bounds a steep derivative.
    )
    return not any(meant)


def _finding(test: _Test, sums: _Sums) -> Measured:
    size = math.sqrt(sums.gap / sums.true)
    return Measured(
        kind=ProbeKind.WRONG_GRADIENT,
        message=f"the rule `{test.rule.function}` gives {test.argument} a gradient that is "
        f"{percent(size)} off from that of its function",
        size=size,
        source=test.source,
        operation=test.operation,
        notes=(
            f"its norm is {np.sqrt(sums.rule / sums.true):.3g} times the true one",
            "autodiff of the function and a finite difference agree with each other",
        ),
        help="mend the rule, and hold it with jax.test_util.check_grads",
    )


def _line_in(rule: Source, made_at: Source | None) -> Source:
    """The line of the rule that gives a gradient. One that it only hands on has none."""
    return made_at if made_at and made_at.function == rule.function else rule


def _primitives(body: Body) -> set[str]:
    found = set()
    for eqn, _ in walk(without_dead_code(body).jaxpr):
        found.add(name := versions.primitive_name(eqn))
        dtypes = [getattr(atom.aval, "dtype", None) for atom in (*eqn.invars, *eqn.outvars)]
        if name == ops.CAST and ops.is_float(dtypes[0]) and ops.is_integer(dtypes[1]):
            found.add("floor")
    return found


def _has_a_jump(graph: Graph) -> bool:
    """Whether a comparison becomes a number, other than to mask one as `x * (x > 0)` does."""
    for choice in graph.values("select_n"):
        if (
            choice.is_live
            and ops.is_float(choice.dtype)
            and all(map(ops.is_literal, choice.inputs[1:]))
        ):
            return True
    for test in graph.values("lt", "le", "gt", "ge"):
        for use in search.uses(test) if ops.is_float(test.inputs[0].dtype) else ():
            if use.op in ops.SUMS or (use.op == "mul" and any(map(ops.is_literal, use.inputs))):
                return True
    return False


def _pulled(fn: Callable[[Arrays], Arrays], arrays: Arrays, cotangents: Arrays) -> Arrays:
    (gradients,) = jax.vjp(fn, arrays)[1](cotangents)
    return list(gradients)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and ops.is_float(leaf.dtype)


def _scale(array: Any) -> Any:
    size = jnp.sqrt(jnp.mean(jnp.square(array)))
    return jnp.where(size > 0, size, 1)


def _noise(like: Any, seed: int) -> Any:
    # Adding to zeros gives it the sharding and the mesh axes of `like`.
    drawn = jax.random.normal(jax.random.key(SEED + seed), like.shape)
    return jnp.zeros_like(like) + drawn.astype(like.dtype)


def _dot(first: Any, second: Any) -> Any:
    return jnp.sum(first.astype(jnp.float32) * second.astype(jnp.float32))
