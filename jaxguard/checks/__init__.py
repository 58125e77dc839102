"""jaxguard's checks."""
