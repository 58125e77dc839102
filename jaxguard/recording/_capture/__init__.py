"""Watching a step, and turning what it does into records."""
