"""jaxguard's staging."""
