"""What procs cost: starting 64 that have torch, beside one `import torch`, and sitting idle."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

START = """
import time
from viceroy.actor import Actor, endpoint, this_host

class Worker(Actor):
    @endpoint
    def work(self):
        import torch
        return torch.ones(1).item()

this_host().spawn_procs({"gpus": 64}).spawn("workers", Worker).work.call().get()
print(time.time())
"""
IDLE = """
import os, sys
from viceroy.actor import Actor, endpoint, this_host

class Worker(Actor):
    @endpoint
    def pid(self):
        return os.getpid()

print(*this_host().spawn_procs({"gpus": 256}).spawn("workers", Worker).pid.call().get().values())
sys.stdin.read()
"""


def python(source: str, preload: str) -> subprocess.Popen[str]:
    command = ["env", f"VICEROY_PRELOAD={preload}", sys.executable, "-u", "-c", source]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def start_up() -> None:
    """From the launch of an interpreter to the last reply, or to the end of the import."""
    samples: dict[str, list[float]] = {START: [], "import time, torch; print(time.time())": []}
    for _ in range(5):
        for source, seconds in samples.items():
            began = time.time()
            seconds.append(float(python(source, "torch").communicate()[0]) - began)
    ours, theirs = map(statistics.median, samples.values())
    print(f"64 procs answer in {ours:.2f} s: {ours / theirs:.2f}x `import torch` ({theirs:.2f} s)")


def idle(preload: str, seconds: float = 10) -> None:
    with python(IDLE, preload) as controller:
        assert controller.stdout is not None
        procs = [psutil.Process(int(pid)) for pid in controller.stdout.readline().split()]
        tree = [psutil.Process(controller.pid), *psutil.Process(controller.pid).children(True)]

        def on_cpu() -> float:
            tasks = [f"/proc/{p.pid}/task/{t.id}/schedstat" for p in tree for t in p.threads()]
            return sum(int(Path(task).read_text().split()[0]) for task in tasks) / 1e9

        time.sleep(2)
        before = on_cpu()
        time.sleep(seconds)
        share = (on_cpu() - before) / seconds
        private = statistics.median(proc.memory_full_info().uss for proc in procs) / 2**20
    print(
        f"256 idle procs {'with' if preload else 'without'} torch: {private:.1f} MiB private each, "
        f"{share:.2%} of a core in all"
    )


if __name__ == "__main__":
    start_up()
    idle("")
    idle("torch")
