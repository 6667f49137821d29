"""%break, %attach and %debug."""

import re
import sys
from typing import Any

from viceroy.magics._arguments import as_usage_errors

_REFUSALS = (ValueError, LookupError, RuntimeError, TimeoutError)

#: By cell: the mesh and ranks on which its error began. The errors would keep their frames alive.
_origins: dict[int, tuple[int, list[int]]] = {}


def _remember_error(result: Any) -> None:
    """For `%debug In[N]`. An actor keeps the frames of its latest error only."""
    if not hasattr(error := result and result.error_in_exec, "failures"):
        return
    from viceroy._debugger.session import stopped

    if origin := stopped.remote_origin(error):
        for earlier, (mesh, ranks) in list(_origins.items()):
            if mesh == origin[0]:
                _origins[earlier] = mesh, sorted({*ranks} - {*origin[1]})
        _origins[result.execution_count] = origin


def _origin_in(cell: int) -> tuple[int, list[int]]:
    if cell not in _origins:
        raise LookupError(f"In[{cell}] has shown no error from an actor since the kernel started")
    if not _origins[cell][1]:
        raise LookupError(
            f"the frames of the error in In[{cell}] are gone, since its ranks have failed again. "
            "%replay with its trace and --pdb reaches them"
        )
    return _origins[cell]


def register(shell: Any) -> None:
    local_debug = shell.find_line_magic("debug")
    shell.events.register("post_run_cell", _remember_error)

    def break_(line: str) -> Any:
        """Set, list or remove breakpoints on the ranks.

            %break [MESH [RANKS]] PLACE [--hits N] [--log TEXT] [--once] [if CONDITION]
            %break [MESH [RANKS]] --errors      stop where an endpoint raises
            %break                              list them
            %break --remove N                   or --clear, for all

        PLACE is train.py:42, In[3]:7 or a function's name, such as Trainer.step.
        """
        from viceroy._commands import breakpoints

        with as_usage_errors(*_REFUSALS):
            return breakpoints.break_line(line, shell.user_ns)

    def attach(line: str) -> None:
        """Open pdb on stopped ranks.

            %attach [MESH [RANKS]] [--pause] [--wait]

        With several ranks, each command goes to all of them, and equal answers are shown once. If
        none is stopped, they are paused after a few seconds: at once with --pause, and never with
        --wait. `continue` and `quit` let them run on, and `detach` leaves them stopped.
        """
        from viceroy._debugger import ranks
        from viceroy._debugger.session import prompt

        words = line.split()
        text = " ".join(word for word in words if word not in ("--pause", "--wait"))
        with as_usage_errors(*_REFUSALS):
            target = ranks.parse_target(text, shell.user_ns) if text else None
            prompt.attach(target, pause="--pause" in words, wait="--wait" in words)

    def debug(line: str) -> Any:
        """After an error from an actor, open pdb on its frames, on the ranks where it began.

            %debug           the last error
            %debug In[4]     the error of that cell

        Otherwise, and with any other argument, this is IPython's own %debug."""
        from viceroy._debugger.session import stopped

        if cell := re.fullmatch(r"In\[(\d+)\]", line.strip()):
            with as_usage_errors(*_REFUSALS):
                return stopped.post_mortem_of(*_origin_in(int(cell[1]))).pdb()
        if line.strip() or not stopped.remote_origin(getattr(sys, "last_value", None)):
            return local_debug(line)
        with as_usage_errors(*_REFUSALS):
            return stopped.post_mortem().pdb()

    for function in (break_, attach, debug):
        # IPython would otherwise fill in the braces of a log message or a condition.
        vars(function)["_ipython_magic_no_var_expand"] = function is not attach
        shell.register_magic_function(function, "line", function.__name__.rstrip("_"))
