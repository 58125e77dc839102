"""Change one token, and see whether the prediction that is scored against that token moves.

The prediction is compared at the old label, with all masks held. Whether it is scored is read from
the derivative of the loss, so a prefix or padding that the loss leaves out does not count.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxguard._core.kinds import ProbeKind
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.data import losses
from jaxguard.checks._analyses.data.losses import Score
from jaxguard.checks._analyses.source.places import place
from jaxguard.probes._changes import changed
from jaxguard.probes._findings import Measured, NotApplicableError, percent
from jaxguard.probes._labels import Task, tasks, telling
from jaxguard.probes._locating import Trial, first_crossing
from jaxguard.probes._lockstep import Lockstep, Runs, differs, pruned
from jaxguard.probes._masks import hold_masks
from jaxguard.probes._routes import follow
from jaxguard.probes._subject import Inputs, Subject, ancestors, replaced
from jaxguard.probes._tapping import has_equation

_ROUNDING = 2e-5  # Above what a causal convolution through an FFT leaves.

Entry = tuple[int, ...]


class _TokenEffect(NamedTuple):
    """What changing one token did. The arrays are shaped as the scores."""

    entry: Entry
    is_scored: bool
    leaks: bool
    relabelled: NDArray[Any]
    movement: NDArray[Any]


def run(subject: Subject) -> tuple[str, list[Measured]]:
    loss = subject.loss()
    before_loss = ancestors([loss])
    scores = [score for score in losses.scores(subject.graph) if score.value in before_loss]
    if not scores:
        raise NotApplicableError("it scores no prediction against labels")
    # The terms of one loss, as the two of a binary cross-entropy, are one task.
    found = list({(x.labels, x.read): x for x in reversed(list(tasks(subject, scores)))}.values())
    found = [task for task in found if task.predicts_ahead or _has_tokens(subject, task)]
    if not found:
        raise NotApplicableError("its labels are not among its inputs, or it reconstructs those")
    subject.require_no_callback([loss])

    findings, tried = [], 0
    for task in found:
        outcomes = list(_outcomes(subject, task, loss))
        tried += sum(outcome.is_scored for outcome in outcomes)
        if any(outcome.leaks for outcome in outcomes):
            findings += _judge(subject, task, outcomes)
    if not tried:
        raise NotApplicableError("none of the tokens that were changed is scored")
    return f"{tried} scored tokens changed, one at a time", findings


def _has_tokens(subject: Subject, task: Task) -> bool:
    """Whether the labels are classes. Floats with two values are bits, or one-hot rows."""
    labels = subject.inputs[task.labels]
    return not ops.is_float(labels.dtype) or len(np.unique(labels)) == 2


def _labels(subject: Subject, task: Task) -> NDArray[Any]:
    """The labels, in the form in which the model reads them."""
    labels = np.asarray(subject.inputs[task.labels])
    return labels.argmax(-1) if task.read.is_decoded else labels


def _outcomes(subject: Subject, task: Task, loss: Value) -> Iterator[_TokenEffect]:
    given, places = subject.awake, (task.labels, task.read.place)
    start = jnp.zeros(2), given, {i: given[i] for i in places}
    forward = pruned(functools.partial(_compare, subject, task.score, loss), *start)
    compiled = jax.jit(jax.jacfwd(forward, has_aux=True))
    for entry in _entries(subject, task):
        inputs = _with_other_token(given, task, entry)
        slopes, maps = jax.device_get(compiled(start[0], given, {i: inputs[i] for i in places}))
        is_scored, leaks = np.nan_to_num(slopes) != 0
        yield _TokenEffect(entry, bool(is_scored), bool(leaks), *maps)
        if leaks and task.predicts_ahead:
            return


def _entries(subject: Subject, task: Task) -> list[Entry]:
    """Entries of the labels' input to try. Those that come first lie at different positions."""
    labels = _labels(subject, task)
    tokens = np.asarray(subject.inputs[task.read.place])
    is_telling = telling(labels)
    entries = np.argwhere(is_telling if is_telling.any() else np.ones_like(is_telling))
    most = subject.runs(12, 256)
    chosen: list[tuple[int, Entry]] = []
    visits = [np.zeros(length, int) for length in labels.shape]
    for row in np.random.default_rng(0).permutation(entries)[: 50 * most]:
        entry = tuple(map(int, row))
        index = task.read.entry_of(entry)
        is_read = min(index) >= 0 and np.less(index, tokens.shape).all()
        if is_read and tokens[index] == labels[entry]:
            # Any axis may be time, so an entry that is new along any of them goes first.
            chosen.append((min(seen[i] for seen, i in zip(visits, entry, strict=True)), entry))
            for seen, i in zip(visits, entry, strict=True):
                seen[i] += 1
    return [entry for _, entry in sorted(chosen, key=lambda pair: pair[0])[:most]]


def _with_other_token(given: Inputs, task: Task, entry: Entry) -> Inputs:
    labels = np.array(given[task.labels])
    classes = labels.argmax(-1) if task.read.is_decoded else labels
    where = np.zeros(classes.shape, bool)
    where[entry] = True
    token = changed(classes, where)[entry]
    is_hot = task.read.is_decoded
    labels[entry] = np.roll(labels[entry], int(token - classes[entry])) if is_hot else token
    contents = {task.labels: labels}
    if task.read.place != task.labels:
        contents[task.read.place] = np.array(given[task.read.place])
        contents[task.read.place][task.read.entry_of(entry)] = token
    return replaced(given, contents)


def _compare(
    subject: Subject, score: Score, loss: Value, dials: Any, given: Inputs, contents: dict[int, Any]
) -> tuple[Any, tuple[Any, Any]]:
    """The loss, with two dials: on the scores whose label changed, and on those that moved too."""
    lockstep, relabelled = Lockstep(True, True), list[Any]()

    def note_labels(operands: list[Runs]) -> list[Runs]:
        relabelled[:] = [_per_score(differs(*operands[_labels_place(score)]), score)]
        return operands

    def turn_dials(results: list[Runs]) -> list[Runs]:
        ((before, after),) = results
        # Of a one-hot product's entries, only that of the label is not 0.
        scale = abs(before) + jnp.sum(abs(before)) / jnp.maximum(jnp.count_nonzero(before), 1)
        movement = jnp.nan_to_num(abs(after - before) / scale)
        movement = jnp.where(movement > _ROUNDING, movement, 0)
        lockstep.keep("maps", (relabelled[0], movement))
        turned = dials[0] * relabelled[0] + dials[1] * (relabelled[0] & (movement > 0))
        return [(before + turned.astype(before.dtype), after)]

    lockstep.edit_operands(score.value, note_labels)
    _hold(subject, score, lockstep)
    lockstep.edit_results(score.value, turn_dials)
    lockstep.tap(loss)
    lockstep.start(subject.body, given, [contents.get(i, old) for i, old in enumerate(given)])
    kept = lockstep.kept
    return kept[loss].sum(), kept["maps"]


def _labels_place(score: Score) -> int:
    return list(score.value.inputs).index(score.labels)


def _per_score(flags: Any, score: Score) -> Any:
    """Flags for the labels, which may have an axis of classes or of an index's columns."""
    shape = score.value.shape
    if flags.size % ops.size(shape):
        return jnp.broadcast_to(flags.any(), shape)
    return flags.reshape(*shape, -1).any(-1)


def _hold(subject: Subject, score: Score, lockstep: Lockstep) -> None:
    def with_old_labels(operands: list[Runs]) -> list[Runs]:
        i = _labels_place(score)
        return [*operands[:i], (operands[i][0],) * len(operands[i]), *operands[i + 1 :]]

    hold_masks(subject, lockstep)
    lockstep.edit_operands(score.value, with_old_labels)


def _judge(subject: Subject, task: Task, outcomes: list[_TokenEffect]) -> list[Measured]:
    """An autoencoder reads its labels too. It reads later tokens, and scores all of them."""
    leak = next(outcome for outcome in outcomes if outcome.leaks)
    if task.predicts_ahead:
        blamed = _crossing(subject, task, leak) or task.score.value
        cause = f"the label's token first reaches the position before it in this `{blamed.op}`"
        remedy = "let each position read only itself and earlier ones: check the mask or the axis"
    elif _is_causal(outcomes):
        blamed, cause = task.score.value, "the model is causal, and its labels are its own inputs"
        remedy = "shift the labels by one, or the inputs"
    elif task.lead == -1 and _is_causal(outcomes, delay=1):  # A longer delay tests a memory.
        blamed, cause = task.score.value, "the model is causal, and its labels are earlier inputs"
        remedy = "shift the other way: a position's label is the token after it"
    elif _scores_a_few(subject, task, outcomes):
        blamed, cause = task.score.value, "only some tokens are scored, and the model sees them all"
        remedy = "give the model the tokens with the scored ones masked"
    else:
        return []
    size = float(leak.movement[leak.relabelled].max())
    path = subject.path(task.read.place)
    token = f"{path}[{', '.join(map(str, task.read.entry_of(leak.entry)))}]"
    finding = Measured(
        kind=ProbeKind.LABEL_LEAK,
        message=f"the prediction of {token} moves by {percent(size)} when that token changes",
        size=size,
        path=path,
        source=place(blamed)["source"],
        operation=blamed.op,
        notes=(cause,),
        help=remedy,
    )
    return [finding]


def _is_causal(outcomes: list[_TokenEffect], delay: int = 0) -> bool:
    """Whether a token moves later predictions, and at most `delay` before its label's."""
    moves_later = False
    for outcome in outcomes:
        own, moved = np.flatnonzero(outcome.relabelled), np.flatnonzero(outcome.movement)
        if own.size and moved.size:
            if np.count_nonzero(moved < own.min()) > delay:
                return False
            moves_later = moves_later or bool(moved.max() > own.max())
    return moves_later


def _scores_a_few(subject: Subject, task: Task, outcomes: list[_TokenEffect]) -> bool:
    """Whether it is a masked model that was never given its masked tokens."""
    scored = [outcome for outcome in outcomes if outcome.is_scored]
    if len(scored) < 3 or not all(outcome.leaks for outcome in scored):
        return False
    labels = _labels(subject, task)
    tokens = np.asarray(subject.inputs[task.read.place])
    # Padding is not scored either, but it is one token.
    unscored = [labels[outcome.entry] for outcome in outcomes if not outcome.is_scored]
    if labels.shape == tokens.shape:
        unscored += list(tokens[labels < 0])
    return len(unscored) > len(scored) and len(set(unscored)) > 2


def _crossing(subject: Subject, task: Task, leak: _TokenEffect) -> Value | None:
    given, read = subject.awake, task.read.place
    others = np.ones(given[read].shape, bool)
    others[task.read.entry_of(leak.entry)] = False
    allowed = replaced(given, {read: changed(given[read], others)})
    trial = Trial(given, _with_other_token(given, task, leak.entry), allowed)
    prepare = functools.partial(_hold, subject, task.score)
    target, innocent = task.score.value, _still_causal(subject, task, trial)
    return first_crossing(
        subject.body, subject.graph, trial, target, leak.relabelled, prepare, innocent
    )


def _still_causal(subject: Subject, task: Task, trial: Trial) -> set[Value]:
    """The values in which the token has moved no position before its own.

    Later positions read it by right, and matter once something mixes them into earlier ones.
    """
    tokens, within = subject.graph.inputs[task.read.place], ancestors([task.score.value])
    axes = range(len(tokens.shape) - ops.is_float(tokens.dtype))
    routes = [follow(tokens, axis, within) for axis in axes]
    if not routes:
        return set()
    # Time is the axis that the model works along.
    route = max(routes, key=lambda x: (len(x.crossings & subject.activations), len(x.crossings)))
    floats = [x for x in route.axes if has_equation(x) and ops.is_float(x.dtype)]
    timed = [x for x in floats if len(route.axes[x]) == 1 and min(route.axes[x]) >= 0]
    timed.sort(key=lambda value: value.order)

    def moved_positions(value: Value, runs: Runs) -> Any:
        (axis,), (before, after) = route.axes[value], runs
        moved = abs(after - before) > _ROUNDING * (abs(before) + 1e-3)
        return jnp.moveaxis(moved, axis, 0).reshape(value.shape[axis], -1).any(1)

    def compare(given: Inputs, other: Inputs) -> list[Any]:
        lockstep = Lockstep(True, True)
        _hold(subject, task.score, lockstep)
        for value in timed:
            lockstep.tap(value, functools.partial(moved_positions, value))
        lockstep.start(subject.body, given, other)
        return [lockstep.kept[value] for value in timed]

    # A matrix of scores has two such axes, and what is made of its rows tells.
    innocent = {value for value in floats if len(route.axes[value]) > 1}
    own: dict[int, int] = {}
    movements = jax.device_get(jax.jit(compare)(trial.given, trial.forbidden))
    for value, moved in zip(timed, movements, strict=True):
        positions = np.flatnonzero(moved.reshape(-1, moved.shape[-1]).any(0))
        # The first value of each length shows where the token itself stands.
        is_first = positions.size and moved.shape[-1] not in own
        if is_first and value not in route.crossings:
            own[moved.shape[-1]] = int(positions[0])
        if not positions.size or positions[0] >= own.get(moved.shape[-1], np.inf):
            innocent.add(value)
    return innocent
