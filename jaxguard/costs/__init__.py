"""What the compiler makes of a step: its memory, its communication and its arithmetic."""

from jaxguard.costs._cards import CARDS, Card
from jaxguard.costs._collectives import Collective, list_collectives
from jaxguard.costs._devices import described_mesh, has_cuda_plugin
from jaxguard.costs._hlo import CompilerTextError
from jaxguard.costs._work import Work, count_work

__all__ = [
    "CARDS",
    "Card",
    "Collective",
    "CompilerTextError",
    "Work",
    "count_work",
    "described_mesh",
    "has_cuda_plugin",
    "list_collectives",
]
