"""A fault that nobody handles ends the program, even if the call's error was caught."""

import time

from checks import report
from monarch.actor import Actor, endpoint, this_host


class Worker(Actor):
    @endpoint
    def fail(self):
        raise BaseException("boom")


worker = this_host().spawn_procs().spawn("worker", Worker)
try:
    try:
        worker.fail.call_one().get()
    except Exception:
        for _ in range(600):
            time.sleep(0.1)
except KeyboardInterrupt:
    report("the main thread is interrupted", True)
    raise
