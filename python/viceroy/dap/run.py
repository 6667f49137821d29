"""`python -m viceroy.dap.run SOCKET ARGS...`: `viceroy run ARGS...`, once an editor has set its
breakpoints. The program ends when the editor leaves."""

import os
import sys

from viceroy import cli
from viceroy.dap import server
from viceroy.dap.program import Program


def main() -> None:
    program = Program()
    server.serve(server.inherited(sys.argv[1]), program, hung_up=lambda: os._exit(1))
    program.may_start.wait()
    sys.argv[:2] = ["viceroy", "run"]
    cli.main()


if __name__ == "__main__":
    main()
