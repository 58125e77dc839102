"""`find_nonfinite`: the operation at which a NaN or an infinity began.

Every execution of an operation has a time (`timing`). One compiled run gives each entry that is not
finite a stamp: the time at which its NaN or infinity began (`stamps`, `stamping`). The earliest
stamp in the results names the operation, and a second run measures it (`measuring`).
"""
