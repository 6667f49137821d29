"""A DDP step under `viceroy run`, at its defaults, against the same script under torchrun.

Both jobs run at once and take turns, so that a change in the machine's speed falls on both. Times
are totals, which include the recorder's checkpoints. The argument is the seconds for each model.
"""

import contextlib
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

SCRIPT = Path(__file__).parent / "workloads" / "ddp_steps.py"
RANKS = 2
LAUNCHERS = (["torch.distributed.run"], ["viceroy", "run"])
# Width, layers, sequences of 32 tokens for each rank, and steps in a turn.
MODELS = [(64, 2, 8, 10), (64, 2, 64, 2)]


@contextlib.contextmanager
def job(launcher: list[str], sizes: list[int]) -> Iterator[Callable[[int], object]]:
    """Gives a function that takes steps, and returns each rank's losses."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(address := f"{folder}/driver")
        server.listen()
        server.settimeout(120)
        flags = ["--standalone", f"--nproc-per-node={RANKS}"]
        command = [sys.executable, "-m", *launcher, *flags, str(SCRIPT), address, *map(str, sizes)]
        with open(f"{folder}/log", "w+") as log, subprocess.Popen(command, stderr=log) as process:
            with contextlib.ExitStack() as stack:
                ranks = [stack.enter_context(server.accept()[0]) for _ in range(RANKS)]
                answers = [stack.enter_context(rank.makefile()) for rank in ranks]

                def take(steps: int) -> object:
                    for rank in ranks:
                        rank.sendall(bytes([steps]))
                    return sorted(json.loads(each.readline()) for each in answers)

                yield take
            process.wait()
            log.seek(0)
            if "stopped recording" in (printed := log.read()) or process.returncode:
                sys.exit(f"{launcher[0]} did not run as usual:\n{printed}")


def measure(sizes: list[int], steps: int, seconds: float) -> str:
    times: tuple[list[float], ...] = ([], [])
    losses: tuple[list[object], ...] = ([], [])
    with job(LAUNCHERS[0], sizes) as theirs, job(LAUNCHERS[1], sizes) as ours:
        for side, take in enumerate((theirs, ours)):
            losses[side].append(take(4))  # DDP settles on its buckets.
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for side in (0, 1, 1, 0):
                start = time.perf_counter()
                losses[side].append((theirs, ours)[side](steps))
                times[side].append((time.perf_counter() - start) / steps)
    if losses[0] != losses[1]:
        sys.exit("the losses differ")
    step = statistics.mean(times[0])
    extra = [(b - a) / step for a, b in zip(*times, strict=True)]
    error = statistics.stdev(extra) / len(extra) ** 0.5
    return (
        f"| {sizes[0]} | {sizes[2] * 32:,} | {len(extra) * steps} | {step * 1e3:.0f} ms "
        f"| {statistics.mean(extra):+.1%} ± {error:.1%} |"
    )


if __name__ == "__main__":
    print("| Width | Tokens a rank | Steps | torchrun's step | Viceroy's |\n|---|---|---|---|---|")
    for *sizes, steps in MODELS:
        print(measure(sizes, steps, float(sys.argv[1]) if sys.argv[1:] else 30), flush=True)
    print("The losses were identical, on every rank at every step.")
