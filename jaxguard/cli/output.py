"""How the commands print a report."""

from jaxguard._core.report import Report


def print_report(report: Report, *, as_json: bool) -> None:
    if as_json:
        print(report.to_json())
        return
    from rich.console import Console

    Console(soft_wrap=True, highlight=False).print(report)
