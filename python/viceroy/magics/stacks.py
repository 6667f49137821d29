"""`%stacks`"""

from typing import Any

from IPython.core.magic_arguments import MagicArgumentParser

from viceroy._commands import reports
from viceroy.magics._arguments import add_job_options, as_usage_errors, job_of


def register(shell: Any) -> None:
    parser = MagicArgumentParser(
        "stacks", description="Groups ranks by what they are doing, smallest group first."
    )
    parser.add_argument("target", nargs="*", help="such as: trainers, trainers 0:8:2")
    parser.add_argument("-n", "--native", action="store_true", help="add C and C++ frames")
    parser.add_argument("-l", "--locals", action="store_true", help="add short values")
    parser.add_argument("-a", "--all", action="store_true", help="keep Viceroy's own frames")
    parser.add_argument(
        "-p", "--profile", type=float, metavar="SECONDS", help="sample, and draw a flame graph"
    )
    add_job_options(parser)
    parser.add_argument(
        "--from", dest="source", metavar="RUN", help="read a past run: last, or its folder"
    )

    def stacks(line: str) -> Any:
        given = parser.parse_argstring(line)
        with as_usage_errors(LookupError, ValueError, OSError):
            options = given.native, given.locals, given.all, given.profile
            return reports.stacks(job_of(given, shell), *options)

    stacks.__doc__ = parser.format_help()
    shell.register_magic_function(stacks)
