"""`pytest --jaxguard`: check every function that the tests jit, and fail the run on a finding."""

import contextlib
import pickle
from pathlib import Path
from typing import Any

import pytest

from jaxguard._core.findings import Finding
from jaxguard.cli._interception import Interception, kinds


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("jaxguard")
    group.addoption("--jaxguard", action="store_true", help="check every function that is jitted")
    group.addoption(
        "--jaxguard-target", metavar="TARGET", help="as --jaxguard, and for this target too"
    )
    group.addoption(
        "--jaxguard-ignore",
        type=kinds,
        action="extend",
        default=[],
        metavar="KIND[,KIND]",
        help="leave these findings out",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may import the code under test, and with it run `@jax.jit`."""
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    _start(config, config.option)


def _start(config: pytest.Config, options: Any) -> None:
    is_wanted = options.jaxguard or options.jaxguard_target
    if is_wanted and not config.pluginmanager.has_plugin(_PytestSession.NAME):
        interception = Interception(
            config.rootpath, options.jaxguard_target, options.jaxguard_ignore
        )
        stack = contextlib.ExitStack()
        stack.enter_context(interception.active())
        config.add_cleanup(stack.close)
        config.pluginmanager.register(_PytestSession(interception), _PytestSession.NAME)


def _is_test_code(file: Path, item: pytest.Item) -> bool:
    patterns = ["conftest.py", *item.config.getini("python_files")]
    return file == item.path or any(map(file.match, patterns))


class _PytestSession:
    NAME = "jaxguard-session"

    def __init__(self, interception: Interception) -> None:
        self._interception = interception

    def pytest_collection_finish(self) -> None:
        faults = self._interception.settings().faults  # By now the tests have set JAX up.
        if faults:
            raise pytest.UsageError(*(f"jaxguard: {fault.message}" for fault in faults))

    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        """A test's own loop may repeat a key or a batch on purpose. The code under test may not."""

        def is_under_test(finding: Finding) -> bool:
            return finding.source is None or not _is_test_code(Path(finding.source.file), item)

        self._interception.end_loops(is_under_test)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        report, traces = self._interception.report(), self._interception.traces
        if hasattr(session.config, "workeroutput"):  # A process of pytest-xdist.
            findings = pickle.dumps(report.findings if traces else ())
            session.config.workeroutput["jaxguard"] = findings, traces
        elif not report.ok and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if output := getattr(node, "workeroutput", {}).get("jaxguard"):
            self._interception.add(pickle.loads(output[0]), traces=output[1])

    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter, exitstatus: int
    ) -> None:
        if exitstatus != pytest.ExitCode.USAGE_ERROR:
            terminalreporter.section("jaxguard")
            terminalreporter.write_line(repr(self._interception.report()))
