"""Symbolic sizes: their algebra, conditions on them, and sizes that meet those."""
