"""jaxguard's shapes."""
