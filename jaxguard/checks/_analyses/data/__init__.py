"""The batch: which arguments it is, how a loss scores it, and how devices share it."""
