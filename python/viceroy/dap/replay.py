"""`python -m viceroy.dap.replay SOCKET TRACE SOURCE_MAP`: replays a trace for an editor."""

import json
import sys
import threading
import tokenize
from typing import Any

from viceroy._runtime import supervision
from viceroy.dap import server
from viceroy.dap.program import Program
from viceroy.replay import TraceError
from viceroy.replay._play.launch import Plan
from viceroy.replay._play.travel import Traveller
from viceroy.replay.command import EXIT_CODES


class Replay(Program):
    def __init__(self, traveller: Traveller) -> None:
        super().__init__()
        self._traveller = traveller

    def configured(self) -> None:
        if not self.may_start.is_set():
            super().configured()
            self._traveller.start(stay=True)

    def source(self, file: str) -> str | None:
        """The text that is being replayed, unless the editor finds the same in the file."""
        text = self._traveller.source(file)
        try:
            with tokenize.open(file) as here:
                return None if here.read() == text else text
        except (OSError, SyntaxError, ValueError):
            return text

    def step_back(self) -> None:
        self._traveller.step_back()

    def reverse_continue(self) -> None:
        self._traveller.reverse_continue()

    def jump(self, index: int) -> None:
        self._traveller.jump(index)

    def messages(self) -> dict[str, Any]:
        fields = ("index", "method", "current")
        found = self._traveller.messages()
        return {"messages": [{name: message[name] for name in fields} for message in found]}


def main() -> int:
    peer = server.inherited(sys.argv[1])
    supervision.show_faults()  # The replayed rank may crash, as the recorded one did.
    try:
        traveller = Traveller(Plan(sys.argv[2], json.loads(sys.argv[3])))
    except (TraceError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    over = threading.Event()
    with traveller:
        traveller.on_end(lambda outcome, text: over.set())
        server.serve(peer, Replay(traveller), traveller.title, hung_up=over.set)
        over.wait()
        result = traveller.result
    if result is None:
        return 0
    print(result)
    return EXIT_CODES[result.outcome]


if __name__ == "__main__":
    sys.exit(main())
