"""Which entries of a program's values read a chosen entry of one of them, from shapes alone.

| module | holds |
| --- | --- |
| `regions` | sets of entries, as a few boxes |
| `moves` | which position of an operand each position of a result comes from |
| `patterns` | what is known of a value's numbers: where a mask is open, where weights are zero |
| `arithmetic` | the operations that such patterns are made of |
| `folding`, `entrywise` | each value's pattern, from those of its operands |
| `gates` | the part of a region that such a pattern lets through |
| `spreading` | how a region passes along one operand of one operation |
| `turns` | how it goes round a loop |
| `cancelling` | where one operand may undo the other |
| `readers` | the analysis itself |
"""
