"""Which devices a collective joins, and which axes of the mesh that is."""

import functools
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from jaxguard.costs._hlo import CompilerTextError, Instruction

_GROUPS = re.compile(
    r", (?:replica_groups|source_target_pairs)=(.*?)(?=, (?!device_ids)\w+=|$)", re.S
)
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
_LISTED = re.compile(r"\{(\{[\d,]+\},?)*\}")
_RESHAPED = re.compile(rf"\[(\d+),(\d+)\]<={_IOTA}")
_ON_MESH = re.compile(r"mesh\[(.*?)\](?:, device_ids=\((.*)\))? \{(.*)\}")
_AXIS = re.compile(r"'([^']*)'(?::\((\d+)\)(\d+))?")


def device_groups(collective: Instruction, device_count: int) -> NDArray[np.int_]:
    """A row for each group of devices, or for each sender and its receiver."""
    found = _GROUPS.search(collective.attributes)
    return parse_groups(found[1] if found else collective.attributes, device_count)


@functools.lru_cache(maxsize=256)
def parse_groups(text: str, device_count: int) -> NDArray[np.int_]:
    """Read any of XLA's three spellings.

    >>> parse_groups("{{0,2},{1,3}}", 4).tolist()
    [[0, 2], [1, 3]]
    >>> parse_groups("[2,2]<=[2,2]T(1,0)", 4).tolist()
    [[0, 2], [1, 3]]
    >>> parse_groups("mesh['a'=2,'b'=2] {'a'}", 4).tolist()
    [[0, 2], [1, 3]]
    """
    if _LISTED.fullmatch(text):
        rows = [_numbers(row) for row in re.findall(r"\{([\d,]+)\}", text)]
        if not rows:  # An empty list stands for one group of all devices.
            rows = [list(range(device_count))]
        # Groups may differ in size. To repeat a member changes nothing about its axes.
        return np.array([np.resize(row, max(map(len, rows))) for row in rows])
    if found := _RESHAPED.fullmatch(text):
        return _iota(found[3], found[4]).reshape(int(found[1]), int(found[2]))
    if found := _ON_MESH.fullmatch(text):
        return _along_axes(*found.groups())
    raise CompilerTextError("These groups of devices have an unknown form", text)


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _iota(shape: str, order: str | None) -> NDArray[np.int_]:
    ids = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
    return ids.transpose(_numbers(order)) if order else ids


def _along_axes(mesh: str, device_ids: str | None, chosen: str) -> NDArray[np.int_]:
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", mesh)}
    places = np.arange(math.prod(sizes.values()))
    ids = places
    if device_ids:
        iota = re.fullmatch(_IOTA, device_ids)
        ids = _iota(iota[1], iota[2]).ravel() if iota else np.array(_numbers(device_ids))
    # Members of a group differ only along the chosen axes, so without those they are equal.
    leaders = places.copy()
    for name, before, size in _AXIS.findall(chosen):
        # `'a':(2)4` is a part of the axis `a`: 4 long, and inside a part that is 2 long.
        earlier_axes = list(sizes.values())[: list(sizes).index(name)]
        outer = math.prod(earlier_axes) * int(before or 1)
        length = int(size or sizes[name])
        stride = len(places) // (outer * length)
        leaders -= places // stride % length * stride
    return ids[np.argsort(leaders, kind="stable")].reshape(len(set(leaders)), -1)


def mesh_axes(groups: NDArray[np.int_], meshes: Sequence[Mapping[str, int]]) -> tuple[str, ...]:
    """The axes along which the members of a group differ, on the mesh that needs the fewest."""
    candidates = []
    for mesh in meshes:
        if groups.max() < math.prod(mesh.values()):
            coordinates = np.unravel_index(groups, tuple(mesh.values()))
            differ = (np.ptp(along, axis=1).any() for along in coordinates)
            axes = tuple(name for name, differs in zip(mesh, differ, strict=True) if differs)
            candidates.append((math.prod(mesh[name] for name in axes), axes))
    return min(candidates, key=lambda each: each[0])[1] if candidates else ()
