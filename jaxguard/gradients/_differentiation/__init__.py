"""Making gradients: at a loss scale, by microbatch, and straight into their sums."""
