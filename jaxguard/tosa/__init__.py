"""jaxguard's tosa."""
