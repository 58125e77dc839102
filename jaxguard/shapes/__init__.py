"""Extents, shape tables, guards and contracts."""

from jaxguard._core.meta import UpperBound
from jaxguard.shapes._domain import Domain, Guard
from jaxguard.shapes._exporting import GuardedExport
from jaxguard.shapes._inference import infer_shapes
from jaxguard.shapes._naming.contracts import expect, local_names
from jaxguard.shapes._padding.bounds import bounded, require_exact
from jaxguard.shapes._padding.noting import NotedBounds, noting_bounds
from jaxguard.shapes._session import checking
from jaxguard.shapes._table import ShapeTable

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
