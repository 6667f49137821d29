"""A small job that fails on one rank, for the tests of editors."""

import subprocess
import sys

LEDGER = """\
import shutil
from viceroy.actor import Actor, ActorError, current_rank, endpoint, this_host


class Ledger(Actor):
    def __init__(self):
        self.total = current_rank().rank

    @endpoint
    def add(self, amount):
        self.total += amount  # adds
        return amount / (7 - self.total)  # fails


ledgers = this_host().spawn_procs({"gpus": 2}).spawn("ledgers", Ledger)
try:
    for amount in (1, 2, 3):
        ledgers.add.call(amount).get()
except ActorError as error:
    shutil.copy(error.trace, "rank1.vtrace")
"""


def record(folder):
    """Leaves the trace in `folder`, and not the source."""
    script = folder / "ledger.py"
    script.write_text(LEDGER)
    subprocess.run([sys.executable, script], cwd=folder, check=True)
    script.unlink()
    return folder / "rank1.vtrace"
