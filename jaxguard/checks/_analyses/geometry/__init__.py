"""What the axes of a value are made of, and along which of them it is read."""
