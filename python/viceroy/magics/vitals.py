"""`%vitals`"""

from typing import Any

from IPython.core import magic_arguments

from viceroy._commands import reports
from viceroy.magics._arguments import as_usage_errors, job_of


def register(shell: Any) -> None:
    @magic_arguments.magic_arguments()
    @magic_arguments.argument("target", nargs="*", help="such as: trainers, trainers 0:8:2")
    @magic_arguments.argument(
        "--steps", "-n", type=int, metavar="N", help="only the latest N steps"
    )
    @magic_arguments.argument(
        "--from", dest="source", metavar="RUN", help="read a past run: last, or its folder"
    )
    def vitals(line: str) -> Any:
        """Plots each rank's loss, gradient norm, step time and memory, by step."""
        given = magic_arguments.parse_argstring(vitals, line)
        with as_usage_errors(LookupError, ValueError, OSError):
            return reports.vitals(job_of(given, shell), given.steps)

    shell.register_magic_function(vitals)
