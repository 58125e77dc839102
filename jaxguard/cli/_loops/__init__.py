"""The loop around the step: faults that show only from one call to the next.

`watching` sees each call, and `anatomy` says what its arguments are. `runs` sorts the calls into
training runs, of which `state`, `keys` and `batches` each judge one side. `compiles` counts what
JAX compiles.
"""
