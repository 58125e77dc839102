"""What the author wrote, where the jaxpr alone does not tell."""
