"""jaxguard's recording."""
