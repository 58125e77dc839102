"""Which entries of a step's inputs are padding.

Zeros in a mask are not enough: they may be a prompt, or what a masked model is left to read. So
padding is a run at the end or the start of a row, which a mask leaves out and which holds one
filler. Rows must differ in length, since a run that all share is as likely a part of the task.
"""

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxguard._ir.graph import reach
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.data import losses
from jaxguard.probes._masks import derived_masks
from jaxguard.probes._subject import Subject, ancestors, descendants

_MOST_AXES = 3  # Of a mask: devices or microbatches, rows, and positions.


class Padding(NamedTuple):
    """The input at `place` is padding `where` its leading axes say."""

    place: int
    where: NDArray[Any]


class _Mask(NamedTuple):
    """`is_real` has no axis of size 1, and `is_given` tells an argument from what is derived."""

    is_real: NDArray[Any]
    is_given: bool


def paddings(subject: Subject, loss: Value) -> list[Padding]:
    contents = _contents(subject, loss)
    masks = list(_masks(subject, contents)) if contents else []
    lengths = list(_lengths(subject))
    leading = [subject.inputs[place].shape[:2] for place in contents]
    found = []
    for place, is_tokens in contents.items():
        content = np.asarray(subject.inputs[place])
        regions = [region for mask in masks for region in _filled(content, mask, is_tokens)]
        regions += [region for each in lengths for region in _filled_after(content, each)]
        # With no filler to show whose mask it is, no other input may have the same rows.
        if not regions and leading.count(content.shape[:2]) == 1:
            regions = [region for mask in masks for region in _unfilled(content, mask)]
        if regions:
            # If two masks disagree, one of them lets some of the padding in.
            found.append(Padding(place, max(regions, key=np.count_nonzero)))
    return found


def _contents(subject: Subject, loss: Value) -> dict[int, bool]:
    """The places of the inputs that a first layer reads, with whether they are tokens."""
    before_loss, tokens, features = ancestors([loss]), set(), set()

    def given(value: Value) -> list[Value]:
        return [each for each in reach([value], _content_operands) if each in subject.places]

    for lookup in filter(before_loss.__contains__, subject.lookups):
        if lookup.inputs[1] not in subject.activations:
            tokens.update(given(lookup.inputs[1]))
    for layer in filter(before_loss.__contains__, subject.graph.values(*ops.MATMULS)):
        if ops.is_row_product(layer) or not subject.activations.isdisjoint(layer.inputs):
            continue
        first, second = layer.inputs[:2]
        # Both sides of `adjacency @ nodes` are data, and its zeros do the masking.
        if layer.op == "dot_general" and layer.params["dimension_numbers"][1][0]:
            continue
        for operand in (first, second):
            features.update(given(operand))
            hot = [x for x in reach([operand], _before_a_cast) if losses.is_one_hot(x)]
            tokens.update(value for test in hot for side in test.inputs for value in given(side))
    found = (tokens | features) - subject.trained
    return {
        place: value in tokens
        for value, place in subject.places.items()
        if value in found and value.shape and _is_varied(subject.inputs[place])
    }


def _content_operands(value: Value) -> Sequence[Value]:
    # A table that is no plain parameter may hold zeros for the padding token, to be relied on.
    if value.op == "gather":
        return value.inputs[:1]
    return () if value.dtype == bool else value.inputs


def _before_a_cast(value: Value) -> list[Value]:
    return list(value.inputs) if value.op in ops.COPIES else []


def _is_varied(array: jax.Array) -> bool:
    """Whether it is more than a mask. One-hot features are, since they have a further axis."""
    if not ops.is_float(array.dtype) and not ops.is_integer(array.dtype):
        return False
    host = np.asarray(array)
    return array.ndim > 2 or bool(((host != host.min()) & (host != host.max())).any())


def _masks(subject: Subject, contents: Container[int]) -> Iterator[_Mask]:
    """The arguments and derived values that may be masks, with true for what is kept."""
    for value, place in subject.places.items():
        # A black and white image is no mask of itself.
        if place in contents or value in subject.trained:
            continue
        if value.shape and ops.is_number(value.dtype):
            yield from _as_masks(np.asarray(subject.inputs[place]))

    drawn = descendants(subject.graph.values("random_bits")) | subject.after_callbacks
    from_data = descendants(subject.graph.inputs) - drawn - subject.after_backward
    derived = [
        mask
        for mask in derived_masks(subject)
        if mask in from_data and mask.shape and not _wraps_an_index(mask)
    ]
    for array in jax.device_get(subject.reader(derived)(subject.inputs)) if derived else ():
        for is_real in (array, ~array):
            yield _Mask(np.squeeze(is_real), is_given=False)


def _wraps_an_index(test: Value) -> bool:
    choices = [user for user in test.users if user.op == "select_n"]
    return test.op == "lt" and any(choice.inputs[-1].op == "add" for choice in choices)


def _as_masks(array: NDArray[Any]) -> Iterator[_Mask]:
    low, high = array.min(initial=1), array.max(initial=0)
    if low == high or ((array != low) & (array != high)).any():
        return
    is_real = np.squeeze(array == high)  # Also of a mask that is added, with 0 and -inf.
    yield _Mask(is_real, is_given=True)
    yield _Mask(~is_real, is_given=False)
    if is_real.ndim > 2 and is_real.shape[-1] == is_real.shape[-2]:  # The keys that a query sees.
        yield _Mask(is_real.any(-2), is_given=False)


def _lengths(subject: Subject) -> Iterator[NDArray[Any]]:
    for value, array in zip(subject.graph.inputs, subject.inputs, strict=True):
        if ops.is_integer(value.dtype) and len(value.shape) == 1:
            yield np.asarray(array)


def _alignments(
    content: NDArray[Any], mask: NDArray[Any]
) -> Iterator[tuple[NDArray[Any], NDArray[Any], int]]:
    """`content` as rows, positions and features, `mask` as the first two, and how many axes."""
    for axes in range(1, min(content.ndim, _MOST_AXES) + 1) if mask.ndim else ():
        *leading, length = content.shape[:axes]
        rows = math.prod(leading)
        # A mask is often one shorter than the tokens: the first is no label, the last no input.
        if mask.shape[-1] in (length, length - 1) and mask.size == rows * mask.shape[-1] > 0:
            flat = mask.reshape(rows, -1)
            missing = length - flat.shape[1]
            for ends in dict.fromkeys([(missing, 0), (0, missing)]):
                yield content.reshape(rows, length, -1), np.pad(flat, [(0, 0), ends], "edge"), axes


def _filled(content: NDArray[Any], mask: _Mask, is_tokens: bool) -> Iterator[NDArray[Any]]:
    """Each way to see the mask's zeros as runs of one filler."""
    for rows, is_real, axes in _alignments(content, mask.is_real):
        # `x > 0` of a feature says nothing of padding.
        if not is_tokens and axes == content.ndim and not mask.is_given:
            continue
        shape = content.shape[:axes]
        if (region := _run_of_filler(rows, is_real, mask.is_given, slack=1)) is not None:
            yield region.reshape(shape)
        region = _run_of_filler(rows[:, ::-1], is_real[:, ::-1], mask.is_given, slack=0)
        if region is not None:
            # The last of the padding on the left is often where the first token is predicted.
            yield (region & np.roll(region, 1, axis=1))[:, ::-1].reshape(shape)
    if content.ndim >= 2 and mask.is_real.shape == content.shape[:2]:  # Time may come first.
        rows = content.swapaxes(0, 1).reshape(*mask.is_real.T.shape, -1)
        if (region := _run_of_filler(rows, mask.is_real.T, False, slack=1)) is not None:
            yield region.T


def _run_of_filler(
    rows: NDArray[Any], is_real: NDArray[Any], is_given: bool, slack: int
) -> NDArray[Any] | None:
    """The padding at the rows' ends. The mask may also leave out `slack` tokens before it."""
    unread = _at_the_end(~is_real)
    if not unread.any() or unread.all():
        return None
    filler = rows[unread.sum(1).argmax(), -1]
    is_filler = ((rows == filler) | ((rows != rows) & (filler != filler))).all(-1)
    region = _at_the_end(is_filler) & unread
    counts = region.sum(1)
    if (unread.sum(1) - counts > slack).any() or counts.max() < 2:
        return None
    # A mask token also ends some rows, but then it stands all over them.
    if (is_filler & ~is_real & ~region).sum() > region.sum() / 4:
        return None
    is_ragged = counts.min() < counts.max()
    return region if is_ragged or (len(rows) == 1 and is_given) else None


def _filled_after(content: NDArray[Any], lengths: NDArray[Any]) -> Iterator[NDArray[Any]]:
    if content.ndim >= 2 and len(content) == len(lengths):
        is_real = np.arange(content.shape[1]) < lengths[:, None]
        rows = content.reshape(*is_real.shape, -1)
        if (region := _run_of_filler(rows, is_real, False, slack=0)) is not None:
            yield region


def _unfilled(content: NDArray[Any], mask: _Mask) -> Iterator[NDArray[Any]]:
    """Padding that holds anything. Then each row of the mask must be ones, and then zeros."""
    for _, is_real, axes in _alignments(content, mask.is_real) if mask.is_given else ():
        counts, region = is_real.sum(1), _at_the_end(~is_real)
        is_sequence = axes >= 2 and content.ndim == axes + ops.is_float(content.dtype)
        # A prefix's mask has that form too, but no prefix takes a whole row.
        is_ragged = 0 < counts.min() < counts.max() == is_real.shape[1]
        if is_sequence and is_ragged and (region == ~is_real).all():
            yield region.reshape(content.shape[:axes])


def _at_the_end(flags: NDArray[Any]) -> NDArray[Any]:
    """Those of `flags` after which a row holds nothing else."""
    return np.logical_and.accumulate(flags[:, ::-1], axis=1)[:, ::-1]
