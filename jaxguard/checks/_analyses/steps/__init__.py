"""A training step's state: what comes back, what is trained, and what is computed in vain."""
