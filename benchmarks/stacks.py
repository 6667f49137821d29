"""Merged stacks of a mesh, beside `py-spy dump` on each of its procs, and how they scale."""

import json
import os
import statistics
import subprocess
import threading
import time
from pathlib import Path

from viceroy import debug
from viceroy.actor import Actor, endpoint, this_host

DEPTH = 10


def descend(depth: int) -> None:
    if depth:
        descend(depth - 1)
    threading.Event().wait()


class Sleeper(Actor):
    @endpoint
    def pid(self) -> int:
        return os.getpid()

    @endpoint
    def hang(self) -> None:
        descend(DEPTH)


class HungMesh:
    def __init__(self, size: int) -> None:
        self.procs = this_host().spawn_procs({"ranks": size})
        self.actors = self.procs.spawn("sleepers", Sleeper)
        self.pids = list(self.actors.pid.call().get().values())
        self.actors.hang.broadcast()
        while [len(group.frames) for group in debug.stacks(self.actors).groups] != [DEPTH + 4]:
            time.sleep(0.2)

    def seconds(self) -> float:
        """From the call to the finished text: the median of 15."""
        times = []
        for _ in range(15):
            start = time.perf_counter()
            str(debug.stacks(self.actors))
            times.append(time.perf_counter() - start)
        return statistics.median(times)


def beside_py_spy(size: int) -> None:
    mesh = HungMesh(size)
    ours = mesh.seconds()
    program = Path(os.environ["VICEROY_PEERS"], "bin", "py-spy")
    start = time.perf_counter()
    dumps = [
        subprocess.check_output([program, "dump", "--json", "--pid", str(pid)]) for pid in mesh.pids
    ]
    theirs = time.perf_counter() - start

    # py-spy gives the innermost frame first.
    report = debug.stacks(mesh.actors, fold=False)
    seen = {
        (rank, tuple((f.function, f.file, f.line) for f in group.frames))
        for group in report.groups + report.others
        for rank in group.ranks
    }
    spied = {
        (rank, tuple((f["name"], f["filename"], f["line"]) for f in reversed(thread["frames"])))
        for rank, dump in enumerate(dumps)
        for thread in json.loads(dump)
    }
    mesh.procs.stop(timeout=0.1).get()
    print(
        f"stacks of {size} procs: {ours * 1e3:.1f} ms, py-spy {theirs * 1e3:.0f} ms: "
        f"{theirs / ours:.0f} times faster"
    )
    print(f"same frames as py-spy: {len(seen & spied)} of {len(seen | spied)} threads")


def scaling(small: int, large: int) -> None:
    times = []
    for size in (small, large):
        mesh = HungMesh(size)
        times.append(mesh.seconds())
        mesh.procs.stop(timeout=0.1).get()
    print(
        f"stacks of {small} procs: {times[0] * 1e3:.1f} ms, of {large}: {times[1] * 1e3:.1f} ms: "
        f"{times[1] / times[0]:.1f} times as long for {large // small} times the procs"
    )


if __name__ == "__main__":
    beside_py_spy(256)
    scaling(100, 1000)
