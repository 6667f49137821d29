import typer

from viceroy.cli._reporting import AsJson, show


def command(as_json: AsJson = False) -> None:
    """Say what this machine offers, what is missing, and how to get it. Exits with 1 if Viceroy
    itself cannot run here."""
    from viceroy import _doctor

    report = _doctor.examine()
    show(report, as_json)
    raise typer.Exit(1 if report.is_broken else 0)
