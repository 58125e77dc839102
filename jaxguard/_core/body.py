"""A jaxpr together with the arrays that it closes over."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr

from jaxguard._core.versions import split_consts


@dataclasses.dataclass(frozen=True)
class Body:
    """A jaxpr, and the values of its `constvars`."""

    jaxpr: Jaxpr
    consts: Sequence[Any]

    @classmethod
    def of(cls, jaxpr: Any) -> "Body":
        return cls(*split_consts(jaxpr))
