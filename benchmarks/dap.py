"""What an editor waits for when every rank of a large mesh is stopped, beside a plain call."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "python"))
from dap_client import Client, line_of

RANKS = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
STEPS = 10
JOB = f"""\
import statistics, timeit
from viceroy.actor import Actor, endpoint, this_host

class Worker(Actor):
    @endpoint
    def nothing(self):
        pass

    @endpoint
    def count(self):
        total = 0  # first
        while total < {STEPS}:
            total += 1

workers = this_host().spawn_procs({{"gpus": {RANKS}}}).spawn("workers", Worker)
times = timeit.repeat(lambda: workers.nothing.call().get(), number=1, repeat=11)
print(statistics.median(times), "s a call")
workers.count.call().get()
"""


def whole_group(dap: Client) -> int:
    """Waits for every rank to stop, and asks what an editor asks then."""
    thread = dap.crowd(RANKS)
    dap.variables(dap.locals(thread))
    return thread


def main() -> None:
    dap = Client()
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder) / "job.py"
        job.write_text(JOB)
        try:
            dap.begin("launch", program=str(job))
            dap.set_breakpoints(job, line_of(JOB, "# first"))
            dap.request("configurationDone")
            thread = whole_group(dap)
            stops_before = len(dap.events("stopped"))
            times = []
            for _ in range(STEPS):
                start = time.perf_counter()
                dap.request("next", threadId=thread)
                thread = whole_group(dap)
                times.append(time.perf_counter() - start)
            stops = (len(dap.events("stopped")) - stops_before) / STEPS
            threads = len(dap.threads())
        finally:
            dap.close()
    step, call = statistics.median(times), float(dap.output().split()[0])
    print(f"{RANKS} ranks: {threads} threads, {stops:.1f} stopped events a step")
    print(f"step and show variables: {step * 1e3:.0f} ms, {step / call:.1f} times a plain call")


if __name__ == "__main__":
    main()
