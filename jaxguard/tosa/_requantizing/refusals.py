"""Why a float cannot be replaced by integers."""

from typing import TYPE_CHECKING

from jaxguard._ir.obstacles import Obstacle, ObstacleKind

if TYPE_CHECKING:
    from jaxguard.tosa._requantizing.nodes import Node

QUANTIZE_STATICALLY = (
    "quantize activations as well as weights to int8, with constant scales:"
    " in qwix, act_qtype='int8' and act_static_scale=True"
)
QUANTIZE_MORE = (
    "quantize the values on both sides of it, as qwix's ODML providers do,"
    " or compute it outside the exported function"
)


class NoIntegerFormError(Exception):
    """`node` is the value at fault, if that is not the one that was being computed."""

    def __init__(
        self, message: str, remedy: str = QUANTIZE_MORE, node: "Node | None" = None
    ) -> None:
        self.obstacle = Obstacle(
            kind=ObstacleKind.UNSUPPORTED_PRIMITIVE, message=message, help=remedy
        )
        self.node = node
