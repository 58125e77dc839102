"""Extents, shape tables, guards and contracts."""

from jaxguard._core.meta import UpperBound
from jaxguard.shapes.bounds import bounded, require_exact
from jaxguard.shapes.contracts import expect, local_names
from jaxguard.shapes.domain import Domain, Guard
from jaxguard.shapes.exporting import GuardedExport
from jaxguard.shapes.inference import infer_shapes
from jaxguard.shapes.noting import NotedBounds, noting_bounds
from jaxguard.shapes.session import checking
from jaxguard.shapes.table import ShapeTable

__all__ = [
    "Domain",
    "Guard",
    "GuardedExport",
    "NotedBounds",
    "ShapeTable",
    "UpperBound",
    "bounded",
    "checking",
    "expect",
    "infer_shapes",
    "local_names",
    "noting_bounds",
    "require_exact",
]
