"""Speed and memory, beside the alternatives. Run with `make bench`."""
