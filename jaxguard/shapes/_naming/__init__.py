"""Contracts: the names that `expect` gives to axes, and their disagreements."""
