"""`%logs`"""

from typing import Any

from IPython.core import magic_arguments

from viceroy._commands import reports
from viceroy.magics._arguments import as_usage_errors, job_of, unquoted


def register(shell: Any) -> None:
    @magic_arguments.magic_arguments()
    @magic_arguments.argument("target", nargs="*", help="such as: trainers, trainers 0:8:2")
    @magic_arguments.argument("-g", "--grep", metavar="PATTERN", help="a regular expression")
    @magic_arguments.argument("-n", "--tail", type=int, default=200, help="lines for each mesh")
    @magic_arguments.argument(
        "--from", dest="source", metavar="RUN", help="read a past run: last, or its folder"
    )
    def logs(line: str) -> Any:
        """Shows what ranks have printed, with equal lines folded."""
        given = magic_arguments.parse_argstring(logs, line)
        pattern = given.grep and unquoted(given.grep)
        with as_usage_errors(LookupError, ValueError):
            return reports.logs(job_of(given, shell), pattern, given.tail)

    logs._ipython_magic_no_var_expand = True  # Braces and dollars are the pattern's own.
    shell.register_magic_function(logs)
