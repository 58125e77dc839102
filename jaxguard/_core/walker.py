"""The names of `jaxguard._ir.control`, for the modules that have not moved onto `_ir` yet."""

from jaxguard._core.body import Body
from jaxguard._ir.control import Call, Cond, Control, Enclosing, Scan, While, control_of, walk

__all__ = ["Body", "Call", "Cond", "Control", "Enclosing", "Scan", "While", "control_of", "walk"]
