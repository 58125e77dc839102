"""Finding the conditions on sizes under which a function traces."""
