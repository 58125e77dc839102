"""`jaxguard run --probe`: the experiments of `jg.probe`, on each training step's first call."""

import contextlib
import dataclasses
import random
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

from jaxguard._core.findings import Finding, Severity, Source
from jaxguard._core.report import jsonable
from jaxguard.cli._interception import Interception
from jaxguard.cli._output import complain

if TYPE_CHECKING:
    from jaxguard.checks._calls import JittedCall
    from jaxguard.checks._hooking import Callee
    from jaxguard.checks._program import Program
    from jaxguard.probes import ProbeReport


@dataclasses.dataclass
class Prober:
    """Probes a step before it runs, since it may donate its arguments.

    Attributes:
        probes: For each step, how its experiments ended.
    """

    interception: Interception
    probes: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    _traces: weakref.WeakSet[Any] = dataclasses.field(default_factory=weakref.WeakSet)
    _steps: set[Hashable] = dataclasses.field(default_factory=set)
    _is_probing: bool = False

    def meet(self, call: "JittedCall") -> None:
        import jax

        from jaxguard._core import versions
        from jaxguard.probes._probing import probe_call

        if self._is_probing or not versions.is_eager() or call.traced.jaxpr in self._traces:
            return
        leaves = jax.tree.leaves((call.args, call.kwargs))
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
            return
        self._traces.add(call.traced.jaxpr)
        name = call.traced.fun_name
        with self._probing(name, call.jitted_at):
            program = call.program()
            if self._is_new_step(name, program):
                settings = self.interception.settings().with_project()
                self._report(name, program.source, lambda: probe_call(call, settings))

    def before_pmap(self, callee: "Callee", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """`pmap` shows its trace to nobody, so it is traced here as a whole."""
        from jaxguard._core import versions
        from jaxguard._core.source import function_source
        from jaxguard._core.tracing import trace
        from jaxguard.checks._program import Program
        from jaxguard.probes import probe

        if self._is_probing or callee.call in self._traces or not versions.is_eager():
            return
        self._traces.add(callee.call)
        name, source = versions.jit_name(callee.fn), function_source(callee.fn)
        static = callee.statics[0]
        try:
            program = Program(trace(callee.call, args, kwargs, static), source)
        except Exception:  # The call itself will say what is wrong with it.
            return
        with self._probing(name, source):
            if self._is_new_step(name, program):
                ignored = self.interception.settings().ignored
                options: Any = {"kwargs": kwargs, "static_argnums": static, "ignore": ignored}
                self._report(name, source, lambda: probe(callee.call, *args, **options))

    def _is_new_step(self, name: str, program: "Program") -> bool:
        """Another shape of batch, or a new closure, is the same step."""
        step = name, program.source, *program.trace.input_paths
        if step in self._steps or not program.differentiates:
            return False
        self._steps.add(step)
        return True

    def _report(self, name: str, source: Source | None, run: Callable[[], "ProbeReport"]) -> None:
        complain(f"probing {name}")
        report = run()
        self.interception.add(report.findings, traces=0)
        experiments = jsonable(report.experiments)
        self.probes.append(
            {"function": name, "source": jsonable(source), "experiments": experiments}
        )
        for experiment in report.experiments:
            complain(f"{name}: {experiment}")

    @contextlib.contextmanager
    def _probing(self, name: str, source: Source | None) -> Iterator[None]:
        import numpy as np

        from jaxguard.checks import RuleKind

        # An experiment may trace the step again, and its Python may draw from these.
        pythons, numpys = random.getstate(), np.random.get_state(legacy=False)
        self._is_probing = True
        try:
            yield
        except Exception as error:  # No fault of ours may end a training run.
            note = Finding(
                kind=RuleKind.UNCHECKED,
                severity=Severity.WARNING,
                message=f"{name} could not be probed: {error!r:.300}",
                source=source,
            )
            self.interception.add([note], traces=0)
        finally:
            self._is_probing = False
            if threading.active_count() == 1:  # A loader's thread must not draw the same again.
                random.setstate(pythons)
                np.random.set_state(numpys)
