"""Random keys, and the samples that are drawn from them."""
