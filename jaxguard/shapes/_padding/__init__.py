"""Padded axes: declaring their bounds, and following those through a program."""
