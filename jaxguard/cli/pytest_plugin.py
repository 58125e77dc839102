"""`pytest --jaxguard`."""
