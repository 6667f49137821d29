"""How sample.vtrace was made. Do not make it again: its use is that old traces go on replaying."""

import os
import sys

import viceroy.replay
from viceroy._runtime import sources
from viceroy.actor import this_host

CELL = """import random, threading, time
from viceroy.actor import Actor, endpoint

class Window(Actor):
    def __init__(self):
        self.lock, self.values = threading.Lock(), []

    @endpoint
    def add(self):
        with self.lock:
            self.values = [*self.values[-4:], (time.time(), random.random())]
        return self.values[-1][1]

    @endpoint
    def mean(self, seconds):
        recent = [value for when, value in self.values if time.time() - when < seconds]
        total = sum(recent)
        mean = total / len(recent)
        return mean
"""

if __name__ == "__main__":
    path = os.path.abspath(sys.argv[1])
    os.chdir("/")
    viceroy.replay.configure(budget="160KiB")
    sources.register("/cells/1.py", CELL, "Cell In[1]")
    exec(compile(CELL, "/cells/1.py", "exec"), namespace := {"__name__": "__main__"})
    window = this_host().spawn_procs().spawn("window", namespace["Window"])
    for _ in range(600):
        window.add.call_one().get()
    os.unlink(window.mean.call_one(0).exception().trace)
    viceroy.replay.save_trace(window, path)
