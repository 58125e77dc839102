"""Holding a graph against the specification and a target. None of this imports JAX."""
