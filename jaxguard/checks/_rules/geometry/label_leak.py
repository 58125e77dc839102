"""A prediction surely reads the label that it is scored against.

The loss then falls faster and lower than it should, and the model is useless when it has to
predict. The usual causes are a causal mask that is missing, transposed or off by one, labels that
are not shifted, a centred convolution, a norm or a mean over time, and a reversed scan. The check
follows a few labels through the model entry by entry, so it needs inputs and labels to be cut from
one array inside the step.

Left alone: masked and diffusion models, autoencoders and VAEs, positions that are not scored, and
whatever a mask that is data might hide. A padding mask that also weighs the loss hides nothing.
`jg.probe` takes the cases that only values show.

Bad:

```python
def loss(embedding, tokens):
    h = embedding[tokens[:, :-1]]
    h += jax.nn.softmax(h @ h.mT) @ h
    return optax.softmax_cross_entropy_with_integer_labels(h @ embedding.T, tokens[:, 1:]).mean()

report = jg.check(jax.grad(loss), jnp.ones((50, 8)), jnp.zeros((4, 17), int))
```

Good:

```python
def loss(embedding, tokens):
    h = embedding[tokens[:, :-1]]
    h += jax.nn.softmax(h @ h.mT, where=jnp.tri(16, dtype=bool)) @ h
    return optax.softmax_cross_entropy_with_integer_labels(h @ embedding.T, tokens[:, 1:]).mean()

report = jg.check(jax.grad(loss), jnp.ones((50, 8)), jnp.zeros((4, 17), int))
```
"""

import collections
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from jaxguard._ir.nodes import Scope, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.data import labels, losses
from jaxguard.checks._analyses.data.labels import (
    LAST,
    MIDDLE,
    NEXT_TO_LAST,
    SAMPLES,
    SampledLabels,
    Tail,
)
from jaxguard.checks._analyses.data.losses import Score, Scoring
from jaxguard.checks._analyses.dependence import moves, patterns, regions
from jaxguard.checks._analyses.dependence.folding import Patterns
from jaxguard.checks._analyses.dependence.readers import Dependence
from jaxguard.checks._analyses.dependence.regions import Reach, Region
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_MOST_LAYERS, _MOST_REPEATS = 256, 8
_REGROUPINGS = frozenset({"reshape", "shard", "unshard"})
_ATTENTION = "this mixes positions", "mask it so that position i sees only the positions j <= i"
_WINDOW = "this window reaches ahead", "pad it on the left only, as padding='CAUSAL' does"
_STATISTIC = (
    "this is a statistic over all positions",
    "take it over the features only, or over the positions so far with a cumulative sum",
)
_BACKWARDS = "this runs backwards in time", "run it from the first position to the last"
_CAUSES: Mapping[str, tuple[str, str]] = {
    "dot_general": _ATTENTION,
    "conv_general_dilated": _WINDOW,
    "reduce_window_sum": _WINDOW,
    "reduce_sum": _STATISTIC,
    **dict.fromkeys(["carry", "rev", "cumsum", "cumprod", "cumlogsumexp"], _BACKWARDS),
}
_ANY_CAUSE = "this moves a position to an earlier one", "let information flow only to later ones"


@rule(RuleKind.LABEL_LEAK)
def find(program: Program) -> Iterator[Suspicion]:
    scores, reconstructions = [], []
    for score in _some_of_each_line(losses.scores(program.graph)):
        chosen = labels.sample(score, Patterns())
        if chosen is None or not chosen.origin.shape:
            continue
        # Floats that are compared with themselves in place are an autoencoder's.
        if score.scoring is Scoring.DISTANCE and not chosen.is_shifted:
            reconstructions.append((chosen.origin, score.prediction))
        else:
            scores.append((score, chosen))

    for score, chosen in scores:
        if not _may_leak(score, chosen):
            continue
        decoded = [prediction for origin, prediction in reconstructions if origin is chosen.origin]
        if finding := _Inquiry(program, score, chosen).finding(decoded):
            yield finding


def _some_of_each_line(scores: Sequence[Score]) -> Iterator[Score]:
    """A Python loop over time has a score in each turn. To follow all would be quadratic."""
    by_site = collections.defaultdict(list)
    for score in scores:
        by_site[intent.call_site(score.value)].append(score)
    for repeats in by_site.values():
        stride = math.ceil(len(repeats) / _MOST_REPEATS)
        yield from repeats[:-1:stride]
        yield repeats[-1]


def _may_leak(score: Score, chosen: SampledLabels) -> bool:
    """A quick pass, which is all that a causal model needs."""
    seeds = {chosen.origin: tuple(reach.doubted for reach in chosen.seeds)}
    dependence = Dependence(seeds, score.value, Patterns(is_thorough=False))
    return any(meeting.may for meeting in _meetings(score, dependence))


def _meetings(score: Score, dependence: Dependence) -> Iterator[Reach]:
    """For each sample, the entries of the score at which both operands read it."""
    for sample in SAMPLES:
        predicted = dependence.through(score.value, score.prediction, sample)
        labelled = dependence.through(score.value, score.labels, sample)
        yield Reach(*map(regions.meet, predicted, labelled))


class _Inquiry:
    """Whether the predictions of one score read their labels, and were not meant to."""

    def __init__(self, program: Program, score: Score, chosen: SampledLabels) -> None:
        self._program, self._score, self._labels = program, score, chosen
        self._tail = Tail(score.value)

        # The batch that is tried is an ordinary one: no special tokens, and every label counts.
        argument = losses.label_origin(score.labels)
        self._masks = self._tail.masks() - {argument}
        assumed = dict.fromkeys(self._masks, patterns.ONES)
        if argument is not None and ops.is_integer(argument.dtype):
            assumed[argument] = patterns.tokens(argument)
        self._patterns = Patterns(assumed, program.trained)
        self._dependence = self._follow()

    def _follow(self, cut_off: Collection[Value] = ()) -> Dependence:
        seeds = {self._labels.origin: self._labels.seeds, **dict.fromkeys(cut_off, ())}
        return Dependence(seeds, self._score.value, self._patterns)

    def finding(self, reconstructions: Sequence[Value]) -> Suspicion | None:
        leaks = self._leaks(self._dependence)
        if not any(leaks) or self._tail.is_random(self._patterns):
            return None
        scored = self._scored(leaks)
        if not scored or self._has_encoder():
            return None

        sample = scored[0]
        crossing = self._crossing(sample)
        if crossing and _is_of_an_encoder(crossing, reconstructions):
            return None
        if crossing and self._predicts_ahead(crossing, sample):
            return self._leak(sample, crossing)
        if leaks[LAST] and self._score.scoring is not Scoring.DISTANCE and self._is_causal():
            return self._unshifted()
        return None

    def _leaks(self, dependence: Dependence) -> list[Region]:
        return [meeting.sure for meeting in _meetings(self._score, dependence)]

    def _scored(self, leaks: list[Region]) -> list[int]:
        """The samples that leak and count in the loss."""
        counted = self._tail.counts(leaks, self._patterns)
        surely = [sample for sample in SAMPLES if counted[sample].sure]
        if surely and not self._masks:
            return surely
        # Data may leave a prefix unscored, but it must score something. The last label may be no
        # input at all.
        is_everywhere = all(counted[sample].may for sample in SAMPLES if sample != LAST)
        return list(SAMPLES[:LAST]) if is_everywhere else []

    @functools.cached_property
    def _model(self) -> list[Value]:
        """What the prediction is computed from, back to the labels' array, in program order."""
        reached = self._dependence.reached

        def operands(value: Value) -> list[Value]:
            return [operand for operand in value.inputs if operand in reached]

        return sorted(search.reach([self._score.prediction], operands), key=lambda x: x.order)

    def _has_encoder(self) -> bool:
        """Whether the tokens are embedded once more, for a decoder that does not see ahead."""
        lookups = {
            value
            for value in self._model
            if value.op == "gather"
            and value.inputs[0] not in self._dependence.reached
            and self._dependence.sure(value, MIDDLE)
        }
        if len(lookups) < 2:
            return False
        return any(not any(self._leaks(self._follow(lookups - {one}))) for one in lookups)

    def _crossing(self, sample: int) -> Value | None:
        """The first operation of the model that takes the sample to an earlier position."""
        # The turns of a loop are positions if it scans over what the labels reach. Those of any
        # other loop are layers, and are looked at one by one.
        layers = {value.scope for value in self._model if value.op == "carry"}
        layers -= {value.scope for value in self._model if value.op == "scan_in"}
        for turn in range(min(max([1, *(loop.trips or 1 for loop in layers)]), _MOST_LAYERS)):
            during = regions.entry(dict.fromkeys(layers, turn))
            starts = {}
            for value in self._model:
                if region := regions.meet(self._dependence.sure(value, sample), during):
                    starts[value] = regions.start(region, layers)
            if crossing := self._first_fall(starts, layers):
                return crossing
        return None

    def _first_fall(self, starts: Mapping[Value, int], layers: Collection[Scope]) -> Value | None:
        # Labels that are not shifted leak as soon as they are back at their own position.
        slack = 0 if self._labels.is_shifted else 1
        # A cut of the finished predictions only lines them up with their labels.
        finished = set(search.upstream(self._score.prediction, ops.COPIES | {"slice"}))
        earliest = math.inf
        for value, start in starts.items():
            if value.op in ("carry", "exit") and value.params.get("loop", value.scope) in layers:
                continue
            before = [starts[operand] for operand in value.inputs if operand in starts]
            is_lined_up = value.op == "slice" and value in finished
            if not before or is_lined_up or value.op in _REGROUPINGS or self._is_batch(value):
                earliest = min(earliest, start)
                continue
            # What a carry gets from the turn before already holds the positions that it adds.
            has_fallen = value.op == "carry" or start < max(before)
            if has_fallen and start < earliest + slack:
                return value
        return None

    def _is_batch(self, value: Value) -> bool:
        return losses.label_origin(value) is losses.label_origin(self._score.labels)

    def _predicts_ahead(self, crossing: Value, sample: int) -> bool:
        """Whether the positions that `crossing` mixes are one step behind their labels.

        An autoencoder's are not: its encoder reads the whole sequence, and nothing cuts its end.
        """
        if self._labels.is_rolled:
            return True
        if not self._labels.is_shifted:
            # The model delays its own input, so that no prediction can read the last label.
            is_token = ops.is_integer(self._labels.origin.dtype)
            return is_token and not self._dependence.reach(self._score.prediction, LAST).may

        model = {value for value in self._model if self._dependence.sure(value, sample)}
        before = search.reach([crossing], lambda value: model.intersection(value.inputs))
        after = search.reach([crossing], lambda value: model.intersection(value.users))
        return any(map(_cuts_the_end, (*before, *after)))

    def _is_causal(self) -> bool:
        """Whether predictions read earlier labels, and not later ones."""
        score, sizes = self._score, moves.axis_sizes(self._score.value)
        readers = [self._dependence.through(score.value, score.prediction, i).may for i in SAMPLES]
        own = [self._dependence.through(score.value, score.labels, i).may for i in SAMPLES]
        others = [regions.without(*pair, sizes) for pair in zip(readers, own, strict=True)]
        if not others[LAST]:
            return bool(others[NEXT_TO_LAST] or others[MIDDLE])
        # Inputs and labels that are swapped put each label's first reader one position earlier.
        looks_back = regions.meet(readers[MIDDLE], own[LAST])
        return bool(looks_back) and not regions.meet(readers[LAST], own[MIDDLE])

    def _reads(self, sample: int) -> str:
        origin, entry = self._labels.origin, self._labels.entries[sample]
        name = self._program.path(origin) if origin.op == "input" else None
        index = [entry[axis] for axis in range(len(origin.shape))]
        position = list(self._labels.places[sample])
        return f"the prediction at {position} reads its own label, {name or 'entry '}{index}"

    def _leak(self, sample: int, crossing: Value) -> Suspicion:
        terms = search.upstream(crossing, {"reduce_sum", "select_n", ops.CAST})
        is_softmax = any(term.op == "exp" for term in terms)
        cause, remedy = _ATTENTION if is_softmax else _CAUSES.get(crossing.op, _ANY_CAUSE)
        return Suspicion(
            kind=RuleKind.LABEL_LEAK,
            message=self._reads(sample),
            notes=(f"{cause}, and is the first to let a position read a later one",),
            help=remedy,
            **place(crossing),
        )

    def _unshifted(self) -> Suspicion:
        return Suspicion(
            kind=RuleKind.LABEL_LEAK,
            message=self._reads(LAST),
            notes=(
                "the model is causal, but each position is scored on an input that it has seen",
            ),
            help="shift the labels: score the predictions [:, :-1] against the tokens [:, 1:]",
            **place(self._score.value),
        )


def _cuts_the_end(value: Value) -> bool:
    if value.op != "slice":
        return False
    axes = zip(value.params["start_indices"], value.shape, value.inputs[0].shape, strict=True)
    # A split of the features keeps no more than half.
    return any(start == 0 and whole / 2 < kept < whole for start, kept, whole in axes)


def _is_of_an_encoder(crossing: Value, reconstructions: Sequence[Value]) -> bool:
    """Whether it gives a recurrence's last state, or what is also decoded into the input again."""
    if crossing.op == "exit":
        return True
    return crossing in search.reach(reconstructions, lambda value: value.inputs)
