"""What becomes of the samples that keys give: which are used, and which may share a key."""

from collections.abc import Iterator

from jaxguard._core import versions
from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.randomness.keys import KeyUse
from jaxguard.checks._analyses.source import intent


def has_effect(use: KeyUse) -> bool:
    """Whether a result of the program needs the sample, or the sample meets the model."""
    for value in search.reach(use.results, lambda each: each.users):
        if value.is_live:
            return True
        # `jax.grad` leaves the loss unused, so what only the loss needs is not live.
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
    if both_draw_rows and _sampled_arrays(first) != _sampled_arrays(second):
        return True
    # One expression may be run for an image, and again for its mask.
    if _is_one_expression(first, second) and all(map(_is_coin_toss, (first, second))):
        return True
    return are_subtracted(first, second)


def _are_alike(first: KeyUse, second: KeyUse) -> bool:
    """Whether both call one sampler for one shape. Only then do they give the same numbers."""
    if not (first.is_draw and second.is_draw):
        return False
    if first.value.shape != second.value.shape:
        return False
    return intent.jax_function(first.value) == intent.jax_function(second.value)


def are_exclusive(first: KeyUse, second: KeyUse, graph: Graph) -> bool:
    """Whether two uses lie in different branches of a `cond`, or different cases of a `where`."""
    if first.scope.excludes(second.scope):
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
    """Whether `value` is computed from an argument by floats alone.

    A sample is not, since it comes from its key through integers.
    """

    def float_operands(later: Value) -> list[Value]:
        return [operand for operand in later.inputs if ops.is_float(operand.dtype)]

    return any(each.op == "input" for each in search.reach([value], float_operands))


def _is_one_expression(first: KeyUse, second: KeyUse) -> bool:
    return intent.caller(first.value) == intent.caller(second.value)


def _is_coin_toss(draw: KeyUse) -> bool:
    """Whether one random number changes a whole argument or not, as in a random flip."""
    if any(result.shape for result in draw.results):
        return False
    for toss in search.downstream(draw.results[0], ops.ENTRYWISE - {"select_n"}):
        for choice in toss.users:
            is_condition = choice.op in ops.CHOICES and choice.inputs[0] is toss
            if is_condition and choice.shape:
                # As in `where(toss, image[:, ::-1], image)`.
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
    """Whether `draw` is a shuffle or a choice, or a `randint` that indexes an array."""
    if versions.INDEX_DRAW_FRAMES & intent.jax_functions(draw.value, as_written=True):
        return True
    return intent.jax_function(draw.value) == versions.RANDINT and bool(_sampled_arrays(draw))


def _sampled_arrays(draw: KeyUse) -> set[Value]:
    """The arrays that a draw shuffles, or that its result indexes."""
    found: set[Value] = set()
    if call := draw.value.scope.library:
        # The first operand is the key.
        found.update(ops.original(x) for x in call.operands[1:] if not ops.is_scalar(x))
    for result in draw.results:
        for index in search.downstream(result, ops.ENTRYWISE | {"slice"}):
            for user in index.users:
                if user.op in ("gather", "dynamic_slice") and user.inputs[0] is not index:
                    found.add(user.inputs[0])
    return found


def _cases_entered(use: KeyUse) -> set[tuple[Value, int]]:
    """The condition of each `where` that the sample leads to, with the case that it enters by."""
    later = set(search.reach(use.results, forward_users))
    entered = set()
    for select in later:
        if select.op != "select_n":
            continue
        for case, operand in enumerate(select.inputs[1:]):
            if operand in later:
                entered.add((_condition(select), case))
    return entered


def _condition(select: Value) -> Value:
    """What decides a `where`. That is one value for all that `vmap` makes of one `cond`."""
    # There is a `where` for each of the cond's results, and each compares the index anew.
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
    """Whether `value` is returned, carried to a loop's next turn, or differentiated."""
    if value in outputs:
        return True
    if value.users:
        return any(user.op == "carry" for user in value.users)
    # `jax.grad` computes the loss, and then drops it.
    return value.is_forward and not value.shape
