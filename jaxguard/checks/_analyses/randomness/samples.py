"""What becomes of the samples that keys give: which are used, and which may share a key."""

from collections.abc import Iterator

from jaxguard._core import versions
from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.randomness.keys import KeyUse
from jaxguard.checks._analyses.source import intent


def has_effect(use: KeyUse) -> bool:
    """`jax.grad` leaves the loss unused, so a sample also counts if it meets the model."""
    for value in search.reach(use.results, lambda each: each.users):
        if value.is_live:
            return True
        for operand in value.inputs:
            if ops.is_float(operand.dtype) and _is_from_an_argument(operand):
                return True
    return False


def are_meant_to_agree(first: KeyUse, second: KeyUse) -> bool:
    """Whether two draws are supposed to give the same numbers."""
    if not _are_alike(first, second):
        return False
    # One shuffle for several arrays keeps the rows of a batch together.
    both_draw_rows = _draws_rows(first) and _draws_rows(second)
    if both_draw_rows and _arrays_of(first) != _arrays_of(second):
        return True
    # One expression may be run for an image, and again for its mask.
    if _is_one_expression(first, second) and all(map(_decides, (first, second))):
        return True
    return are_subtracted(first, second)


def _are_alike(first: KeyUse, second: KeyUse) -> bool:
    """Only the same sampler, asked for the same shape, gives the same numbers."""
    if not (first.is_draw and second.is_draw):
        return False
    if first.value.shape != second.value.shape:
        return False
    return intent.jax_function(first.value) == intent.jax_function(second.value)


def are_exclusive(first: KeyUse, second: KeyUse, graph: Graph) -> bool:
    """Whether they lie in different branches of one `cond`, or only ever meet in a `where`."""
    for ours, theirs in zip(first.scope.chain, second.scope.chain, strict=False):
        # The branches of one `cond` are different scopes that share their operands.
        if ours is not theirs and ours.operands is theirs.operands:
            return True
    # Entering different cases is not enough: a sample may also go round the `where`.
    our_cases, their_cases = _cases_entered(first), _cases_entered(second)
    for condition, case in our_cases:
        others = [other for tested, other in their_cases if tested is condition and other != case]
        if not others or not _is_confined(first, condition, case, graph):
            continue
        if any(_is_confined(second, condition, other, graph) for other in others):
            return True
    return False


def forward_users(value: Value) -> list[Value]:
    return [user for user in value.users if not user.is_backward and user.op != "carry"]


def _is_from_an_argument(value: Value) -> bool:
    """Whether floats lead to it from one. A sample comes from its key through integers."""
    earlier = search.reach([value], lambda each: [x for x in each.inputs if ops.is_float(x.dtype)])
    return any(each.op == "input" for each in earlier)


def _is_one_expression(first: KeyUse, second: KeyUse) -> bool:
    return intent.caller(first.value) == intent.caller(second.value)


def _decides(draw: KeyUse) -> bool:
    """Whether it is one toss of a coin, on which a whole argument is changed or not."""
    if any(result.shape for result in draw.results):
        return False
    for toss in search.downstream(draw.results[0], ops.ENTRYWISE - {"select_n"}):
        for choice in toss.users:
            if choice.op in ops.CHOICES and choice.inputs[0] is toss and choice.shape:
                return any(ops.original(case).op == "input" for case in choice.inputs[1:])
    return False


def are_subtracted(first: KeyUse, second: KeyUse) -> bool:
    """Whether one random function is taken at two points, as for a Brownian increment."""
    if not _is_one_expression(first, second):
        return False

    def later(value: Value) -> list[Value]:
        # A user that comes earlier is a loop's carry, which leads into another turn.
        return [user for user in value.users if user.order > value.order and not user.is_backward]

    ours, theirs = set(search.reach(first.results, later)), search.reach(second.results, later)
    meeting = min(ours.intersection(theirs), key=lambda value: value.order, default=None)
    if meeting is None or meeting.op != "sub":
        return False
    # Two bare samples would only cancel.
    return {ops.original(side) for side in meeting.inputs}.isdisjoint(first.results)


def _draws_rows(draw: KeyUse) -> bool:
    if versions.INDEX_DRAW_FRAMES & intent.jax_functions(draw.value, as_written=True):
        return True
    return intent.jax_function(draw.value) == versions.RANDINT and bool(_arrays_of(draw))


def _arrays_of(draw: KeyUse) -> set[Value]:
    """The arrays that a draw shuffles, or that its result indexes."""
    found: set[Value] = set()
    if call := draw.value.scope.library:
        # The first operand is the key.
        found.update(ops.original(x) for x in call.operands[1:] if not ops.is_scalar(x))
    for result in draw.results:
        for index in search.downstream(result, ops.ENTRYWISE | {"slice"}):
            lookups = [user for user in index.users if user.op in ("gather", "dynamic_slice")]
            found.update(lookup.inputs[0] for lookup in lookups if lookup.inputs[0] is not index)
    return found


def _cases_entered(use: KeyUse) -> set[tuple[Value, int]]:
    """The condition of each `where` that the sample leads to, and by which case."""
    later = set(search.reach(use.results, forward_users))
    return {
        (_condition(select), case)
        for select in later
        if select.op == "select_n"
        for case, operand in enumerate(select.inputs[1:])
        if operand in later
    }


def _condition(select: Value) -> Value:
    """`vmap` turns a cond into one `where` for each result, which each compare its index."""
    *_, root = search.chain(select.inputs[0])
    if root.dtype == bool or ops.is_integer(root.dtype):
        return root
    # A float is no index: two thresholds on it are two conditions.
    return ops.original(select.inputs[0])


def _is_confined(use: KeyUse, condition: Value, case: int, graph: Graph) -> bool:
    """Whether the sample has no effect unless `condition` picks `case`."""

    def is_gate(user: Value, value: Value) -> bool:
        if user.op != "select_n" or _condition(user) is not condition:
            return False
        places = [i for i, operand in enumerate(user.inputs) if operand is value]
        return places == [case + 1]  # Operand 0 is the condition.

    def ungated(value: Value) -> Iterator[Value]:
        return (user for user in forward_users(value) if not is_gate(user, value))

    outputs = set(graph.outputs)
    return not any(_escapes(value, outputs) for value in search.reach(use.results, ungated))


def _escapes(value: Value, outputs: set[Value]) -> bool:
    """Whether it is returned, carried to a loop's next turn, or differentiated."""
    if value in outputs:
        return True
    if value.users:
        return any(user.op == "carry" for user in value.users)
    # `jax.grad` computes the loss, and then drops it.
    return value.is_forward and not value.shape
