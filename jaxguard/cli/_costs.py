"""`jaxguard run --cost`: the cost of each jitted step, printed before the step first runs."""

import contextlib
import dataclasses
import sys
from typing import TYPE_CHECKING, Any, TextIO

from jaxguard._core.findings import Finding, Severity
from jaxguard.cli._interception import Interception
from jaxguard.cli._output import complain, show

if TYPE_CHECKING:
    from jaxguard.checks._calls import JittedCall
    from jaxguard.costs import Cost

# Libraries jit small helpers of their own, which are no steps.
_LEAST_LIBRARY_PEAK = 2**20


@dataclasses.dataclass
class CostListener:
    """Prints at once, since a script that runs out of memory may be killed with no chance to."""

    interception: Interception
    on: str | None
    stream: TextIO
    costs: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    is_usable: bool | None = None

    def __call__(self, call: "JittedCall") -> None:
        import jax

        from jaxguard import costs
        from jaxguard._core.versions import outermost_trace
        from jaxguard.checks import RuleKind

        if outermost_trace() is not None:  # The call is only a part of a `grad` or a `vmap`.
            return
        if not self._can_compile():
            return
        name = call.traced.fun_name
        try:
            program = call.program()
            with jax.transfer_guard("allow"):
                cost = costs.cost_of_trace(program.trace, name, program.source, on=self.on)
            if program.source or cost.peak_bytes >= _LEAST_LIBRARY_PEAK:
                self._report(cost)
        except Exception as error:  # No fault of ours may end a training run.
            note = Finding(
                kind=RuleKind.UNCHECKED,
                severity=Severity.WARNING,
                message=f"the cost of {name} is not known: {error!s:.400}",
                source=call.jitted_at,
            )
            self.interception.add([note], traces=0)
            complain(note.message)

    def _can_compile(self) -> bool:
        """`--on` cannot be tried before the script starts, since that would import JAX."""
        from jaxguard import costs

        if self.is_usable is None:
            try:
                costs.cost(lambda: 0, on=self.on)
                self.is_usable = True
            except (ValueError, RuntimeError, ModuleNotFoundError) as error:
                complain(f"--cost: {error}")
                self.is_usable = False
        return self.is_usable

    def _report(self, cost: "Cost") -> None:
        from jaxguard.checks._silencing import commented_kinds

        if cost.to_dict() in self.costs:  # A function that is traced again and again.
            return
        kept = [each for each in cost.findings if each.kind not in commented_kinds(each).kinds]
        self.interception.add(kept, traces=0)
        self.costs.append(cost.to_dict())
        with contextlib.suppress(AttributeError, ValueError):  # The script may have closed it.
            sys.stdout.flush()
        # The findings follow in the report, unless the step may be the script's end.
        show(dataclasses.replace(cost, findings=() if cost.fits else tuple(kept)), self.stream)
        print(file=self.stream, flush=True)
