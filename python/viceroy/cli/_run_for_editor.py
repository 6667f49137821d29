"""`viceroy run` or `viceroy watch`, once an editor has set its breakpoints. It ends when the editor
leaves.

The adapter starts it as `python -m viceroy.cli._run_for_editor SOCKET run|watch ARGS...`."""

import contextlib
import os
import re
import signal
import sys

from viceroy._dap import server
from viceroy._dap.program import Program
from viceroy._watch.command import Command
from viceroy.cli import run, watch

_NEEDS_A_LAUNCHER = re.compile(
    r"environment variable (RANK|WORLD_SIZE|MASTER_\w+) expected|^'(LOCAL_RANK|RANK|WORLD_SIZE)'$"
)


def main() -> None:
    program = Program()
    program.on_hang_up = _end  # Or it would run on from its breakpoint for a moment.
    server.serve(server.inherited(sys.argv[1]), program)
    program.may_start.wait()
    sys.argv[:2] = ["viceroy"]
    sys.orig_argv[1:] = ["-m", *sys.argv]  # The history shows this.
    if sys.argv[1] == "watch":
        # The editor has chosen an interpreter, and has not activated its environment.
        os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        return watch.command(sys.argv[2:])
    try:
        run.run(sys.argv[2:], is_for_editor=True)
    finally:
        if _NEEDS_A_LAUNCHER.search(str(getattr(sys, "last_exc", ""))):
            advice = 'add "nprocPerNode" to the launch configuration, with the number of ranks'
            print(f"viceroy: this script needs torchrun's variables: {advice}.", file=sys.stderr)


def _end() -> None:
    if Command.latest is not None:  # It would go on without its watcher.
        from viceroy._outside.processes import Process, Tree

        # A shell does not pass the signal on to the launcher that it runs.
        for process in Tree().with_descendants([Process(Command.latest.process.pid)]):
            with contextlib.suppress(OSError):
                os.kill(process.pid, signal.SIGTERM)
    os._exit(1)


if __name__ == "__main__":
    main()
