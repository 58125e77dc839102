"""jaxguard's gradients."""
