"""From a jaxpr to a TOSA graph. Unlike the rest of `jaxguard.tosa`, this imports JAX."""
