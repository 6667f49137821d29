"""A long day in two notebooks, after which all that they use must be as it began: `./dev soak`.

Both kernels train, stop at breakpoints, are interrupted, lose ranks, spawn and stop actors, and
run cells again. One is also restarted. The other is not, and keeps one mesh throughout, since a
restart hides leaks.
"""

import argparse
import contextlib
import ctypes
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from kernel_client import Kernel

MIB = 1 << 20
PR_SET_CHILD_SUBREAPER = 36
# What a rank's log may hold, and all saved traces together. Disk use moves within these.
RECORDING = "budget=32MiB trace_quota=4MiB"
# How much each figure may grow. Allocators keep what is freed, and IPython keeps every cell.
SLACK = {"memory": 16 * MIB, "disk": 16 * MIB}

CLASSES = """
import gc, os, signal, time
import torch
import torch.distributed as dist
from viceroy import debug
from viceroy.actor import Actor, context, current_rank, endpoint, this_host
from viceroy.spmd import setup_torch_elastic_env

class Trainer(Actor):
    def __init__(self):
        torch.set_num_threads(1)
        dist.init_process_group("gloo")
        self.rank = current_rank().rank
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)
        self.steps = 0

    @endpoint
    def step(self):
        batch = torch.randn(32, 16)
        loss = (self.model(batch) - batch.sum(1, keepdim=True)).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.steps += 1
        return loss.item()

    @endpoint
    def wait_for(self, path):
        print("waiting")
        while not os.path.exists(path):
            time.sleep(0.05)

    @endpoint
    def fail(self):
        return 1 / (self.rank - 1)

    @endpoint
    def pid(self):
        return os.getpid()

    @endpoint
    def procs(self):
        return context().actor_instance.proc_mesh

class Visitor(Actor):
    def __init__(self, state):
        self.state = state

    @endpoint
    def divide(self, by):
        return len(self.state) / by

def start(name):
    procs = this_host().spawn_procs({"gpus": 2}, name=f"{name}_procs")
    setup_torch_elastic_env(procs)
    mesh = procs.spawn(name, Trainer)
    mesh.step.call().get()
    return mesh
"""
SPAWN = "passing = start('passing')"
SETUP = f"{CLASSES}\nlasting = start('lasting')\n{SPAWN}"


def train(kernel, mesh):
    cell = kernel.run(f"losses = [{mesh}.step.call().get() for _ in range(100)]\nlosses[-1].get(0)")
    assert float(cell.result) < 0.1, cell.result


def stop_at_a_breakpoint(kernel, mesh):
    kernel.run(f"""
with debug.break_at({mesh}, "Trainer.step", condition="self.rank == 1"):
    pending = {mesh}.step.call()
    stopped = debug.wait(timeout=100)
    stopped.next()
    assert stopped.eval("tuple(batch.shape)") == {{1: (32, 16)}}
    assert [finding.kind for finding in debug.diagnose({mesh}).findings] == ["paused"]""")
    assert "4242" in kernel.run(f"%attach {mesh} 1", answers=["p 4241 + 1", "c"]).stdout
    kernel.run("pending.get(100);")


def interrupt_a_call(kernel, mesh):
    with tempfile.TemporaryDirectory() as folder:
        wait = random.choice(["pending.get()", "await pending"])
        cell = kernel.start(f"pending = {mesh}.wait_for.call('{folder}/go')\n{wait}")
        kernel.wait_until(lambda: "waiting" in cell.stdout)
        kernel.interrupt()
        assert kernel.finish(cell).error["ename"] == "KeyboardInterrupt", cell.traceback
        assert "wait_for" in kernel.run(f"print(debug.stacks({mesh}))").stdout
        Path(folder, "go").touch()
        kernel.run("pending.get(100);")


def interrupt_training(kernel, mesh):
    cell = kernel.start(f"print('begun')\nwhile True: {mesh}.step.call().get()")
    kernel.wait_until(lambda: cell.stdout)
    time.sleep(random.uniform(0, 0.2))
    kernel.interrupt()
    assert kernel.finish(cell).error["ename"] == "KeyboardInterrupt", cell.traceback
    kernel.run(f"{mesh}.step.call().get(100);")


def raise_on_a_rank(kernel, mesh):
    assert "ZeroDivisionError" in kernel.execute(f"{mesh}.fail.call().get()").traceback


def kill_a_rank(kernel, mesh):
    cell = kernel.execute(f"""
os.kill(passing.pid.call().get().get({random.randrange(2)}), signal.SIGKILL)
passing.step.call().get()""")
    assert "SIGKILL" in cell.traceback, cell.traceback
    kernel.run(SPAWN)


def run_cells_again(kernel, mesh):
    kernel.run(CLASSES)
    kernel.run(SPAWN)


def spawn_and_stop_actors(kernel, mesh):
    """On the procs of a mesh that stays. The last one fails before it is stopped."""
    kernel.run(f"""
procs = {mesh}.procs.call().get(100).get(0)
for number in range(20):
    visitors = procs.spawn(f"visitors{{number}}", Visitor, os.urandom(1 << 18))
    assert visitors.divide.call(1 << 18).get(100).values() == [1, 1]
    if number == 19:
        visitors.divide.broadcast(0)
    visitors.stop().exception(100)""")


def restart(kernel, mesh):
    how = random.choice(["politely", "by force", "after a crash"])
    if how == "after a crash":
        os.kill(kernel.pid, signal.SIGKILL)
    kernel.restart(now=how != "politely")


ACTIVITIES = [
    train,
    stop_at_a_breakpoint,
    interrupt_a_call,
    interrupt_training,
    raise_on_a_rank,
    kill_a_rank,
    run_cells_again,
    spawn_and_stop_actors,
]


def descendants(kernels):
    """Those that live. Orphans become our children, so none is missed."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
            elif process.ppid() == os.getpid() and process.pid not in [k.pid for k in kernels]:
                os.waitpid(process.pid, os.WNOHANG)
    return found


def cpu_seconds(kernels):
    total = 0
    for process in [psutil.Process(), *descendants(kernels)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def disk_use(folder):
    return sum(path.lstat().st_blocks * 512 for path in folder.rglob("*"))


def descriptors_of(pid):
    """Without the 8 files that a process may keep for large messages."""
    files = [os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()]
    return len(files) - min(8, sum("memfd:viceroy-message" in file for file in files))


def measure(kernels, scratch):
    """What is in use once every kernel has just replaced its passing mesh."""
    for kernel in kernels:
        kernel.run(SPAWN)
        kernel.run("gc.collect();")
    time.sleep(15)  # For the procs that were replaced to stop.
    lasting = kernels[0]
    agent = next(each for each in psutil.Process(lasting.pid).children() if "agent" in each.name())
    rank = lasting.run("lasting.pid.call().get().get(1)").result
    watched = {"kernel": lasting.pid, "agent": agent.pid, "rank": int(rank)}
    figures = {("all", "processes"): len(descendants(kernels)), ("all", "disk"): disk_use(scratch)}
    for name, pid in watched.items():
        process = psutil.Process(pid)
        memory = process.memory_info()
        figures[name, "memory"] = memory.rss - memory.shared
        figures[name, "descriptors"] = descriptors_of(pid)
        figures[name, "threads"] = process.num_threads()
    return figures


def describe(kind, figure):
    return f"{figure / MIB:.1f} MiB" if kind in SLACK else str(figure)


def work(kernels, scratch, minutes, cores):
    """Returns the problems."""
    problems, done = [], Counter()

    def attempt(activity, kernel, mesh):
        done[activity.__name__] += 1
        try:
            activity(kernel, mesh)
        except Exception as error:
            problems.append(f"{activity.__name__} on {mesh}: {type(error).__name__}: {error}")
            print(problems[-1], flush=True)

    # The ledger fills, and imports, threads and caches come with first use.
    for activity in 21 * [train] + 2 * ACTIVITIES:
        attempt(activity, kernels[0], "lasting")
    before = measure(kernels, scratch)
    began, spent, reports = time.monotonic(), cpu_seconds(kernels), 1
    while (elapsed := time.monotonic() - began) < 60 * minutes:
        if random.random() < 0.03:
            attempt(restart, kernels[1], "")
        else:
            kernel = random.choices(kernels, [3, 1])[0]
            attempt(random.choice(ACTIVITIES), kernel, random.choice(["lasting", "passing"]))
        if elapsed > 600 * reports:
            now = measure(kernels, scratch).items()
            figures = ", ".join(f"{who} {kind} {describe(kind, n)}" for (who, kind), n in now)
            print(f"{10 * reports} min: {figures}", flush=True)
            reports += 1
        time.sleep(max(0, began + (cpu_seconds(kernels) - spent) / cores - time.monotonic()))
    after = measure(kernels, scratch)

    print(", ".join(f"{name} {count}" for name, count in sorted(done.items())))
    for (who, kind), first in before.items():
        last = after[who, kind]
        line = f"{who} {kind}: {describe(kind, first)} at first, {describe(kind, last)} at last"
        print(line)
        if last > first + SLACK.get(kind, 0):
            problems.append(line)
    return problems


def main():
    parser = argparse.ArgumentParser("./dev soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--cores", type=float, default=1, help="the CPU to use, on average")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random.seed(options.seed)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    with tempfile.TemporaryDirectory(prefix="soak-") as name, contextlib.ExitStack() as stack:
        scratch = Path(name)
        places = {key: scratch / key for key in ("VICEROY_RUNTIME_DIR", "TMPDIR", "XDG_CACHE_HOME")}
        for place in places.values():
            place.mkdir(0o700)
        env = {key: str(place) for key, place in places.items()} | {"VICEROY_RECORD": RECORDING}
        kernels = [stack.enter_context(Kernel(env=env, setup=SETUP, cwd=name)) for _ in range(2)]
        problems = work(kernels, scratch, options.minutes, options.cores)
        stack.close()
        _, left = psutil.wait_procs(descendants([]), timeout=30)
        problems += [f"still running: {process.cmdline()}" for process in left]
        # Traces stay on purpose, and torch makes a cache of its own.
        files = [*places["VICEROY_RUNTIME_DIR"].iterdir(), *places["TMPDIR"].iterdir()]
        problems += [f"left behind: {path}" for path in files if "torchinductor" not in path.name]
    print("\n".join([f"{len(problems)} problems", *problems]))
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
