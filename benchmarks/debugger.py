"""What a breakpoint costs the code that never reaches it, beside debugpy, and what it costs to set
a breakpoint on 256 ranks and to step them, beside a plain call."""

import contextlib
import json
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from viceroy import debug
from viceroy.actor import Actor, endpoint, this_host

RANKS = 256
ROUNDS = 9


def add(total: int, number: int) -> int:
    return total + number % 7


def calls() -> int:
    total = 0
    for number in range(20_000):
        total = add(total, number)
    return total


def with_a_cold_branch() -> int:
    total = 0
    for number in range(20_000):
        total += number % 7
        if total < 0:
            total = 0  # The breakpoint.
    return total


BREAKPOINT_LINE = with_a_cold_branch.__code__.co_firstlineno + 5
WORKLOADS = {"other functions": calls, "other lines of its function": with_a_cold_branch}


class Worker(Actor):
    @endpoint
    def time(self) -> list[float]:
        """The best of many short runs is the least disturbed by the rest of the machine."""
        return [min(elapsed(work) for _ in range(100)) for work in WORKLOADS.values()]

    @endpoint
    def start_debugpy(self) -> int:
        import debugpy

        return int(debugpy.listen(("127.0.0.1", 0))[1])

    @endpoint
    def nothing(self) -> None:
        pass

    @endpoint
    def count(self) -> None:
        total = 0
        for number in range(1000):
            total += number


def elapsed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Debugpy:
    """Just enough of a DAP client to attach and to set a breakpoint."""

    def __init__(self, port: int) -> None:
        self._file = socket.create_connection(("127.0.0.1", port), timeout=120).makefile("rwb")
        self._sent = 0
        self._await(request_seq=self._send("initialize", adapterID="benchmark"))
        attach = self._send("attach", justMyCode=True)
        self._await(event="initialized")
        self._send("configurationDone")
        self._await(request_seq=attach)

    def _send(self, command: str, **arguments: Any) -> int:
        self._sent += 1
        request = {"seq": self._sent, "type": "request", "command": command, "arguments": arguments}
        body = json.dumps(request).encode()
        self._file.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self._file.flush()
        return self._sent

    def _await(self, **wanted: Any) -> Any:
        while True:
            length = int(self._file.readline().split()[1])
            message = json.loads(self._file.read(length + 2))
            if wanted.items() <= message.items():
                return message

    def _set(self, *lines: int) -> Any:
        points = [{"line": line} for line in lines]
        request = self._send("setBreakpoints", source={"path": __file__}, breakpoints=points)
        return self._await(request_seq=request)["body"]["breakpoints"]

    @contextlib.contextmanager
    def breakpoint(self) -> Iterator[None]:
        assert self._set(BREAKPOINT_LINE)[0]["verified"]
        yield
        self._set()


def overhead() -> None:
    procs = this_host().spawn_procs({"gpus": 1})
    worker, neighbour = procs.spawn("worker", Worker), procs.spawn("neighbour", Worker)
    place = f"{__file__}:{BREAKPOINT_LINE}"
    cases: dict[str, Callable[[], Any]] = {
        "no debugger": contextlib.nullcontext,
        "no debugger, again (the noise)": contextlib.nullcontext,
        "Viceroy, breakpoint on this actor": lambda: debug.break_at(worker, place),
        "Viceroy, on another in its proc": lambda: debug.break_at(neighbour, place),
    }
    times: dict[str, list[list[float]]] = {}

    def measure(name: str, case: Callable[[], Any]) -> None:
        with case():
            times.setdefault(name, []).append(worker.time.call_one().get())

    for _ in range(ROUNDS):
        for name, case in cases.items():
            measure(name, case)
    # It cannot be taken out again, so it comes last, in the same process.
    peer = Debugpy(worker.start_debugpy.call_one().get())
    for _ in range(3):
        measure("debugpy", peer.breakpoint)

    best = {name: list(map(min, zip(*runs, strict=True))) for name, runs in times.items()}
    print(f"{'Time, as a ratio to undebugged':<36}" + "".join(f"{name:>30}" for name in WORKLOADS))
    for name in list(best)[1:]:
        ratios = (mine / base for mine, base in zip(best[name], best["no debugger"], strict=True))
        print(f"{name:<36}" + "".join(f"{ratio:>30.3f}" for ratio in ratios))
    procs.stop().get()


def at_scale() -> None:
    procs = this_host().spawn_procs({"gpus": RANKS})
    workers = procs.spawn("workers", Worker)
    idle = procs.spawn("idle", Worker)
    times: dict[str, list[float]] = {}

    def measure(name: str, work: Callable[[], object]) -> None:
        times.setdefault(name, []).append(elapsed(work))

    def call() -> None:
        list(idle.nothing.call().get().values())

    call()
    workers.nothing.call().get()
    for _ in range(ROUNDS):
        call()
        measure("call", call)
        for name, place in (
            ("line", f"{__file__}:{BREAKPOINT_LINE}"),
            ("function", "Worker.count"),
        ):
            measure(f"break at a {name}", lambda place=place: debug.break_at(workers, place))  # type: ignore[misc]
            debug.list_breakpoints()[0].remove()

    with debug.break_at(workers, "Worker.count"):
        pending = workers.count.call()
        stopped = debug.wait(RANKS)
    for move in (stopped.next, stopped.step):
        for _ in range(ROUNDS):
            measure("call", call)
            measure(move.__name__, move)
            assert len(stopped) == RANKS
    stopped.resume()
    pending.get()

    base = statistics.median(times["call"])
    print(f"\nOn {RANKS} ranks {'median':>20} {'ratio to call':>15} {'first time':>12}")
    for name, runs in times.items():
        median = statistics.median(runs)
        print(f"{name:<22} {median * 1e3:>7.1f} ms {median / base:>15.2f} {runs[0] / base:>12.2f}")
    procs.stop().get()


if __name__ == "__main__":
    for part in (overhead, at_scale):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
