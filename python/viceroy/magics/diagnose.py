"""`%diagnose`"""

from typing import Any

from IPython.core import magic_arguments

from viceroy._commands import reports
from viceroy.magics._arguments import add_job_options, as_usage_errors, job_of, unquoted


def register(shell: Any) -> None:
    @magic_arguments.magic_arguments()
    @magic_arguments.argument("target", nargs="*", help="such as: trainers, trainers 0:8:2")
    @magic_arguments.argument(
        "--replicas", metavar="EXPRESSION", help="also compare this model, such as self.model"
    )
    @magic_arguments.argument(
        "--timeline", metavar="FILE", help="also save calls and collectives, for Perfetto"
    )
    @magic_arguments.argument(
        "--from", dest="source", metavar="RUN", help="read a past run: last, or its folder"
    )
    def diagnose(line: str) -> Any:
        """Names the rank at fault in a hang, a crash or a slow job."""
        given = magic_arguments.parse_argstring(diagnose, line)
        replicas, timeline = (text and unquoted(text) for text in (given.replicas, given.timeline))
        with as_usage_errors(LookupError, ValueError, OSError):
            return reports.diagnose(job_of(given, shell), replicas, timeline)

    add_job_options(diagnose.parser)
    diagnose.__doc__ = diagnose.parser.format_help()
    shell.register_magic_function(diagnose)
