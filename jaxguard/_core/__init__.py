"""What every area shares. Import from its modules: several of them load without JAX."""
