"""What the collective hooks and the ledger add to a DDP step.

The difference is far below the noise between two runs of a training step, so it is measured where
it can be seen: with one rank, on the buckets of the same model, in alternating blocks with and
without. The watchdog's sampling is measured as its thread's CPU time. Their sum is then set against
the step of two ranks, which is also timed both ways. Times are CPU times, which other work on the
machine disturbs least.
"""

import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn

from viceroy import collectives
from viceroy.collectives import operators
from viceroy.diagnosis.journal import Journal
from viceroy.diagnosis.ledger import Ledger

MODELS = {"small": (64, 2), "medium": (256, 2)}  # Width and layers, for 8 sequences of 64 tokens.
BLOCKS = 6


class Buckets(collectives.Subscriber):
    def __init__(self) -> None:
        self.sizes: list[int] = []

    def issued(self, collective: collectives.Collective) -> None:
        self.sizes.append(collective.inputs[0].numel())


def set_hooks(hooked: bool) -> None:
    operators._library._destroy()
    operators._library = torch.library.Library("c10d", "IMPL")
    if hooked:
        operators.install()


def alternate(action: Callable[[], object], repeats: int) -> tuple[float, float]:
    """Median CPU seconds, of all threads, without the hooks and with them."""
    times: dict[bool, list[float]] = {False: [], True: []}
    for block in range(2 * BLOCKS):
        set_hooks(hooked := block % 4 in (1, 2))
        for _ in range(repeats):
            start = time.process_time()
            action()
            times[hooked].append(time.process_time() - start)
    set_hooks(True)
    return statistics.median(times[False]), statistics.median(times[True])


def measure(width: int, layers: int, alone: Any) -> str:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, layers))
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(8, 64, width)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    for _ in range(3):  # DDP settles on its buckets in the second.
        step()
    collectives.subscribe(buckets := Buckets())
    step()
    collectives.unsubscribe(buckets)

    (watchdog,) = (each for each in threading.enumerate() if each.name == "viceroy-watchdog")
    clock = time.pthread_getcpuclockid(watchdog.ident or 0)
    began, used = time.monotonic(), time.clock_gettime(clock)
    bare_step, hooked_step = alternate(step, 3)
    sampling = (time.clock_gettime(clock) - used) / (time.monotonic() - began)

    tensors = [torch.zeros(size) for size in buckets.sizes]
    bare, hooked = alternate(lambda: [dist.all_reduce(each, group=alone) for each in tensors], 25)
    share = (hooked - bare) / bare_step + sampling
    return (
        f"{sum(buckets.sizes):,} parameters in {len(tensors)} buckets: "
        f"{share:.2%} of a step of {bare_step * 1e3:.0f} ms "
        f"(hooks {(hooked - bare) * 1e6:.0f} us, sampling {sampling:.2%}); "
        f"whole steps with over without: {hooked_step / bare_step:.3f}"
    )


def rank_main(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    collectives.install()
    collectives.subscribe(Ledger(Journal(f"{folder}/{rank}"), lambda what, timeout: None))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    alone = [dist.new_group([each]) for each in range(2)][rank]
    for name, size in MODELS.items():
        result = measure(*size, alone)
        if rank == 0:
            print(f"ledger, {name} transformer, {result}", flush=True)
    dist.barrier()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        forks = multiprocessing.get_context("fork")
        ranks = [forks.Process(target=rank_main, args=(rank, folder)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    raise SystemExit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
