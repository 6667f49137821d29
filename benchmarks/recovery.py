"""The time from a rank's SIGKILL until all ranks have finished a step together again.

The peer is the quickest restart of a job: torchrun stays up and restarts its workers, which load a
checkpoint of the very step before the kill. So it queues for no scheduler, and repeats no work.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

RANKS, KILLS, STEPS_BETWEEN, WIDTH = 3, 3, 15, 512
#: Steps. Until the recorder's log has reached its full size, it writes to new pages of memory.
EARLY, LATER = 60, 100


def steps_after(kills):
    return STEPS_BETWEEN + LATER * (kills == KILLS)


def make():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = [each for _ in range(4) for each in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers)
    return model, torch.optim.AdamW(model.parameters())


def backward(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(64, WIDTH)).square().mean().backward()


def note(folder, *words):
    with open(folder / "log", "a") as log:
        print(time.monotonic(), *words, file=log)


def die(folder):
    note(folder, "kill", -1, 0)
    os.kill(os.getpid(), signal.SIGKILL)


def kills_in(folder):
    return (folder / "log").read_text().count("kill")


def torchrun_worker(folder):
    import torch.distributed as dist

    # torchrun's store outlives its workers, and would give the new ones the old ones' addresses.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model, optimizer = make()
    if (checkpoint := folder / "checkpoint").exists():
        for part, state in zip((model, optimizer), torch.load(checkpoint), strict=True):
            part.load_state_dict(state)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(steps_after(int(os.environ["TORCHELASTIC_RESTART_COUNT"]))):
        backward(parallel, optimizer)
        optimizer.step()
        note(folder, "step", rank, size)
    if kills_in(folder) < KILLS:
        if rank == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], checkpoint)
        dist.barrier()
        if rank == 1:
            die(folder)
        backward(parallel, optimizer)
    dist.destroy_process_group()


def with_torchrun(folder):
    flags = ["--standalone", f"--nproc-per-node={RANKS}", f"--max-restarts={KILLS}"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, __file__, folder]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def with_viceroy(folder):
    from viceroy.actor import Actor, endpoint
    from viceroy.fault_tolerance import Replica, ReplicaGroups

    class Trainer(Actor):
        def __init__(self):
            self.model, self.optimizer = make()
            self.replica = Replica(model=self.model, optimizer=self.optimizer)

        @endpoint
        def train(self, kill):
            """Replica 1 dies at once if it has yet to for this `kill`. All then step together."""
            replica, together = self.replica, 0
            for _ in replica.steps(10**9):
                if together == steps_after(kill):
                    return
                if replica.index == 1 and kill and kills_in(folder) < kill:
                    die(folder)
                backward(self.model, self.optimizer)
                if replica.commit():
                    self.optimizer.step()
                    note(folder, "step", replica.index, replica.size)
                    together += replica.size == RANKS

    groups = ReplicaGroups("trainers", Trainer, replicas=RANKS)
    for kill in range(KILLS + 1):
        groups.train.run(kill).get()
    groups.stop().get()


def measure(run):
    """Medians, in seconds: until all have stepped together, until any has stepped, and steps."""
    with tempfile.TemporaryDirectory() as name:
        run(folder := Path(name))
        lines = map(str.split, (folder / "log").read_text().splitlines())
        log = sorted((float(at), what, int(rank), int(size)) for at, what, rank, size in lines)
    recoveries, stalls = [], []
    for killed in (at for at, what, _, _ in log if what == "kill"):
        # The killed rank is the last to step again. What the others log earlier is an old step.
        back = next(at for at, _, rank, size in log if at > killed and (rank, size) == (1, RANKS))
        recoveries.append(back - killed)
        reduced = [at for at, _, _, size in log if killed < at < back and 0 < size < RANKS]
        stalls.append(min(reduced, default=back) - killed)
    assert len(recoveries) == KILLS
    ends = [at for at, _, rank, size in log if (rank, size) == (0, RANKS)]
    steps = [later - earlier for earlier, later in zip(ends, ends[1:], strict=False)]
    return [statistics.median(each) for each in (recoveries, stalls, steps[:EARLY], steps[EARLY:])]


def main():
    print(f"{RANKS} ranks, {4 * WIDTH * (WIDTH + 1):,} parameters and AdamW, {KILLS} kills")
    ours, theirs = measure(with_viceroy), measure(with_torchrun)
    titles = ("all ranks train again", "training goes on", "an early step", "a later step")
    for title, mine, peer in zip(titles, ours, theirs, strict=True):
        print(f"{title:24} {mine:7.4f} s   torchrun {peer:7.4f} s: {peer / mine:.2f} times as long")


if __name__ == "__main__":
    torchrun_worker(Path(sys.argv[1])) if sys.argv[1:] else main()
