"""Change what the padding holds, and see whether the loss or a gradient moves.

Masks and labels stay as they were, even where the step derives them from the very tokens.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxguard._core.findings import Severity
from jaxguard._core.kinds import ProbeKind
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses.data import losses
from jaxguard.checks._analyses.source.places import place
from jaxguard.probes._changes import changed
from jaxguard.probes._findings import Measured, NotApplicableError, percent
from jaxguard.probes._locating import Trial, first_crossing
from jaxguard.probes._lockstep import Lockstep, Runs, as_in_the_first
from jaxguard.probes._masks import hold_masks
from jaxguard.probes._padding import Padding, paddings
from jaxguard.probes._subject import Inputs, Subject, ancestors, replaced
from jaxguard.probes._tapping import has_equation

# Well above what another order of a float32 sum gives.
_LEAST_IN_A_LOSS, _LEAST_IN_A_GRADIENT = 1e-5, 1e-3
_CLEAR_IN_A_LOSS, _CLEAR_IN_A_GRADIENT = 2e-4, 5e-3


def run(subject: Subject) -> tuple[str, list[Measured]]:
    loss = subject.loss()
    subject.require_no_callback([loss])
    found = paddings(subject, loss)
    if not found:
        raise NotApplicableError("no mask marks a part of its inputs as padding")
    gradients = [value for value in subject.gradients if value not in subject.after_callbacks]
    measure = jax.jit(functools.partial(_measure, subject, loss, gradients))
    given = subject.awake

    def with_contents(contents: dict[int, Any]) -> Any:
        inputs = replaced(given, contents)
        return jax.device_get(measure(given, {each.place: inputs[each.place] for each in found}))

    loss_before, norms_before = with_contents({})
    findings: dict[Any, Measured] = {}
    for padding in found:
        # The effects of many positions may cancel by chance, but hardly twice.
        fillings = [
            {padding.place: changed(given[padding.place], padding.where, seed=seed)}
            for seed in range(subject.runs(1, 3))
        ]
        refilled, (loss_after, norms_after) = max(
            ((filling, with_contents(filling)) for filling in fillings),
            key=lambda tried: _distance([loss_before], [tried[1][0]]),
        )
        in_loss = _distance([loss_before], [loss_after])
        in_gradients = _distance(norms_before, norms_after)
        if in_loss > _LEAST_IN_A_LOSS:
            target = loss
        elif in_gradients > _LEAST_IN_A_GRADIENT:
            gaps = [np.abs(a - b).sum() for a, b in zip(norms_before, norms_after, strict=True)]
            target = gradients[int(np.argmax(np.nan_to_num(gaps)))]
        else:
            continue
        crossing = _crossing(subject, padding, refilled, target)
        finding = _finding(subject, padding, crossing or target, in_loss, in_gradients)
        findings.setdefault(finding.source, finding)
    count = sum(int(padding.where.sum()) for padding in found)
    paths = ", ".join(subject.path(padding.place) for padding in found)
    return f"{count:,} padded positions of {paths} changed", list(findings.values())


def _measure(
    subject: Subject, loss: Value, gradients: list[Value], given: Inputs, contents: dict[int, Any]
) -> tuple[Any, list[Any]]:
    """The loss and the gradients with other contents. Of the first run only the masks are left."""
    lockstep = Lockstep(True, True)
    _hold(subject, lockstep)
    lockstep.tap(loss, lambda runs: runs[1], name="loss")
    for gradient in gradients:
        lockstep.tap(gradient, _norms)
    lockstep.start(subject.body, given, [contents.get(i, old) for i, old in enumerate(given)])
    kept = lockstep.kept
    return kept["loss"], [kept[gradient] for gradient in gradients]


def _hold(subject: Subject, lockstep: Lockstep) -> None:
    hold_masks(subject, lockstep)
    for score in losses.scores(subject.graph):
        if has_equation(score.labels) and score.labels not in ancestors([score.prediction]):
            lockstep.edit_results(score.labels, as_in_the_first)


def _norms(runs: Runs) -> Any:
    """Those of a gradient's rows, which show a change without a second copy of the gradient."""
    return jnp.sqrt(jnp.sum(jnp.square(runs[1]), axis=-1)) if runs[1].ndim > 1 else runs[1]


def _distance(before: list[Any], after: list[Any]) -> float:
    """The relative distance. Padding that holds NaN can make a result NaN, and is then to blame."""
    first, second = (np.concatenate([[0], *map(np.ravel, each)]) for each in (before, after))
    if not np.isfinite(first).all():
        return np.inf if np.isfinite(second).all() else 0
    if not np.isfinite(second).all():
        return 0  # The new filler is one that the step cannot take.
    return float(np.linalg.norm(second - first) / (np.linalg.norm(first) or 1))


def _crossing(
    subject: Subject, padding: Padding, refilled: dict[int, Any], target: Value
) -> Value | None:
    given = subject.awake
    real = {padding.place: changed(given[padding.place], ~padding.where)}
    trial = Trial(given, replaced(given, refilled), replaced(given, real))
    prepare = functools.partial(_hold, subject)
    where: Any = True
    # A padded position rightly reads real ones. If only such positions have moved by the time
    # that all are summed up, the fault is that sum's.
    for total, moved, is_padding in _moving_sums(subject, padding, trial, target):
        if not (moved & ~is_padding).any():
            return total
        target, where = total.inputs[0], ~is_padding
        break
    return first_crossing(subject.body, subject.graph, trial, target, where, prepare)


def _moving_sums(
    subject: Subject, padding: Padding, trial: Trial, target: Value
) -> Iterator[tuple[Value, NDArray[Any], NDArray[Any]]]:
    """Each reduction over positions that moves, with which of its terms move and are padding."""
    regions, before_target = {}, ancestors([target])
    for total in subject.graph.values("reduce_sum", "reduce_max", "reduce_min"):
        if total in before_target and total in subject.activations and not total.scope.loops:
            regions[total] = _padded_terms(total, padding.where)
    totals = [total for total, region in regions.items() if region is not None]

    def compare(given: Inputs, refilled: Inputs) -> list[Any]:
        lockstep = Lockstep(True, True)
        _hold(subject, lockstep)
        for total in totals:
            lockstep.tap(total.inputs[0], _has_moved, name=total)
        lockstep.start(subject.body, given, refilled)
        return [lockstep.kept[total] for total in totals]

    movements = jax.device_get(jax.jit(compare)(trial.given, trial.forbidden))
    for total, moved in zip(totals, movements, strict=True):
        if moved.any() and moved.shape == total.inputs[0].shape:
            yield total, moved, regions[total]


def _padded_terms(total: Value, where: NDArray[Any]) -> Any:
    """Which terms of a reduction are padding, if it runs over the positions."""
    shape = total.inputs[0].shape
    # The model may be given all tokens but the last.
    for region in (where, where[..., :-1], where.ravel(), where[..., :-1].ravel()):
        if shape[: region.ndim] == region.shape and region.ndim - 1 in total.params["axes"]:
            return region.reshape(region.shape + (1,) * (len(shape) - region.ndim))
    return None


def _has_moved(runs: Runs) -> Any:
    before, after = runs
    return abs(after - before) > _LEAST_IN_A_LOSS * jnp.mean(abs(before))


def _finding(
    subject: Subject, padding: Padding, blamed: Value, in_loss: float, in_gradients: float
) -> Measured:
    effects = []
    if in_loss > _LEAST_IN_A_LOSS:
        effects.append(f"the loss by {percent(in_loss)}")
    if in_gradients > _LEAST_IN_A_GRADIENT:
        effects.append(f"the gradients by {percent(in_gradients)}")
    path = subject.path(padding.place)
    # Without gradients, a slight movement of the loss is all that a real leak may show.
    is_slight = in_loss < _CLEAR_IN_A_LOSS and 0 < in_gradients < _CLEAR_IN_A_GRADIENT
    return Measured(
        severity=Severity.NOTE if is_slight else Severity.WARNING,
        kind=ProbeKind.PADDING_LEAK,
        message=f"changing the padding of {path} moves {' and '.join(effects)}",
        size=in_loss if in_loss > _LEAST_IN_A_LOSS else in_gradients,
        path=path,
        source=place(blamed)["source"],
        operation=blamed.op,
        notes=(
            f"{int(padding.where.sum()):,} of its {padding.where.size:,} positions are padding",
            f"padding and real entries first meet in this `{blamed.op}`, {blamed}",
        ),
        help="mask the padding here: out of attention's keys, or out of the sum or the statistic",
    )
