"""`python -m viceroy._dap.replay SOCKET TRACE SOURCE_MAP`: replays a trace for an editor."""

import json
import sys
import threading
import tokenize
from typing import Any

from viceroy._commands.replay import EXIT_CODES
from viceroy._dap import server
from viceroy._dap.program import Program
from viceroy._replay.play.debugging import ReplayDebugger
from viceroy._replay.play.launch import Plan
from viceroy._runtime.core import supervision
from viceroy.replay import TraceError


class Replay(Program):
    def __init__(self, debugger: ReplayDebugger) -> None:
        super().__init__()
        self._debugger = debugger

    def configured(self) -> None:
        if not self.may_start.is_set():
            super().configured()
            self._debugger.start(stay=True)

    def source(self, file: str) -> str | None:
        """The text that is being replayed, unless the editor finds the same in the file."""
        text = self._debugger.source(file)
        try:
            with tokenize.open(file) as here:
                return None if here.read() == text else text
        except (OSError, SyntaxError, ValueError):
            return text

    def step_back(self) -> None:
        self._debugger.step_back()

    def reverse_continue(self) -> None:
        self._debugger.reverse_continue()

    def jump(self, index: int) -> None:
        self._debugger.jump(index)

    def messages(self) -> dict[str, Any]:
        fields = ("index", "method", "current")
        found = self._debugger.messages()
        return {"messages": [{name: message[name] for name in fields} for message in found]}


def main() -> int:
    peer = server.inherited(sys.argv[1])
    supervision.show_faults()  # The replayed rank may crash, as the recorded one did.
    try:
        debugger = ReplayDebugger(Plan(sys.argv[2], json.loads(sys.argv[3])))
    except (TraceError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    over = threading.Event()
    with debugger:
        debugger.on_end(lambda outcome, text: over.set())
        program = Replay(debugger)
        program.on_hang_up = over.set
        server.serve(peer, program, debugger.title)
        over.wait()
        result = debugger.result
    if result is None:
        return 0
    print(result)
    return EXIT_CODES[result.outcome]


if __name__ == "__main__":
    sys.exit(main())
