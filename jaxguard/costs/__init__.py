"""What the compiler makes of a step: its memory, its communication and its arithmetic."""

from jaxguard._core.kinds import CostKind
from jaxguard.costs._advice import CostFinding
from jaxguard.costs._arithmetic import Callback, LineFlops
from jaxguard.costs._cards import CARDS, Card
from jaxguard.costs._collectives import Collective, list_collectives
from jaxguard.costs._cost import Cost
from jaxguard.costs._costing import cost, cost_of_trace
from jaxguard.costs._devices import described_mesh, has_cuda_plugin
from jaxguard.costs._hlo import CompilerTextError
from jaxguard.costs._memory import MemoryUse
from jaxguard.costs._roles import Group
from jaxguard.costs._search import largest_batch
from jaxguard.costs._work import Work, count_work

__all__ = [
    "CARDS",
    "Callback",
    "Card",
    "Collective",
    "CompilerTextError",
    "Cost",
    "CostFinding",
    "CostKind",
    "Group",
    "LineFlops",
    "MemoryUse",
    "Work",
    "cost",
    "cost_of_trace",
    "count_work",
    "described_mesh",
    "has_cuda_plugin",
    "largest_batch",
    "list_collectives",
]
