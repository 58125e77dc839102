"""A jaxpr as data. A primitive is taught here once, and every interpreter asks.

| module | holds |
| --- | --- |
| `primitives` | the table: what kind of operation each primitive is |
| `axes`, `links` | how the axes of its operands become those of its results |
| `control` | which jaxprs an equation runs, and how values reach them |
| `graph`, `nodes` | a jaxpr and all that it holds, as one graph of operations and values |
| `solver` | any lattice carried over that graph to a fixed point, forward or backward |
| `evaluator` | a jaxpr run with hooks |
"""
