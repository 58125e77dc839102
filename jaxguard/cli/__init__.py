"""The `jaxguard` command and the pytest plugin."""
