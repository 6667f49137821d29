import contextlib

from viceroy.cli._reporting import Controller, joined


def command(controller: Controller = None) -> None:
    """A prompt for a running job: list, attach, cast, break, pause and continue."""
    from viceroy.debug.console import Console

    with contextlib.suppress(KeyboardInterrupt), joined(controller):
        Console().cmdloop("Type help for the commands.")
