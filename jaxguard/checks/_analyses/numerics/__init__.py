"""Which numbers a value can hold, and where an operation fails on them."""
