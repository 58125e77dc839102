"""Extents, shape tables, guards and contracts."""

from jaxguard.shapes.session import checking

__all__ = ["checking"]
