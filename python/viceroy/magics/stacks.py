"""`%stacks`"""

from typing import Any

from IPython.core import magic_arguments
from IPython.core.error import UsageError


def register(shell: Any) -> None:
    @magic_arguments.magic_arguments()
    @magic_arguments.argument("target", nargs="*", help="such as: trainers, trainers 0:8:2")
    @magic_arguments.argument("-n", "--native", action="store_true", help="add C and C++ frames")
    @magic_arguments.argument("-l", "--locals", action="store_true", help="add short values")
    @magic_arguments.argument("-a", "--all", action="store_true", help="keep Viceroy's own frames")
    @magic_arguments.argument(
        "-p", "--profile", type=float, metavar="SECONDS", help="sample, and draw a flame graph"
    )
    def stacks(line: str) -> Any:
        """Groups ranks by what they are doing, smallest group first."""
        from viceroy.stacks._command import run

        given = magic_arguments.parse_argstring(stacks, line)
        try:
            return run(
                given.target, shell.user_ns, given.native, given.locals, given.all, given.profile
            )
        except (LookupError, ValueError) as error:
            raise UsageError(error.args[0]) from None

    shell.register_magic_function(stacks)
