"""Distributed tensor code against the same steps written as an actor.

Both run on the same procs, one thread each, in alternating blocks. The actor gets one call a step.
"Fetched" waits for each step's result, as a loop that logs its loss does; "queued" for the last.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn

import viceroy
from viceroy.actor import Actor, endpoint, this_host
from viceroy.spmd import setup_torch_elastic_env

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 10
STEPS = 10  # In a block.
PRODUCTS = 10  # In a step.

Step = Callable[[], Any]
Average = Callable[[list[Any]], None]


def products(width: int, average: Average) -> Step:
    """Nothing but operations of 1 ms, and one reduction."""
    x, weights = torch.randn(width, width), torch.randn(width, width) / width**0.5

    def step() -> Any:
        y = x
        for _ in range(PRODUCTS):
            y = y @ weights
        average([total := y.sum()])
        return total

    return step


def training(width: int, average: Average) -> Step:
    """Data-parallel SGD. Its products take 1 ms, and most of its operators far less."""
    layers = [part for _ in range(4) for part in (nn.Linear(width, width), nn.ReLU())]
    model, x = nn.Sequential(*layers), torch.randn(width, width)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> Any:
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        average([each.grad for each in model.parameters()])
        optimizer.step()
        return loss.detach()

    return step


def average_by_hand(tensors: list[Any]) -> None:
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()


class ByHand(Actor):
    def __init__(self) -> None:
        torch.set_num_threads(1)
        dist.init_process_group("gloo")

    @endpoint
    def build(self, workload: Callable[[int, Average], Step], width: int) -> None:
        torch.manual_seed(0)
        self.run = workload(width, average_by_hand)

    @endpoint
    def step(self) -> Any:
        return self.run()


def width_for_a_millisecond() -> tuple[int, float]:
    def seconds(width: int) -> float:
        x, times = torch.randn(width, width), []
        for _ in range(15):
            start = time.thread_time()
            x @ x
            times.append(time.thread_time() - start)
        return statistics.median(times)

    return min(((n, seconds(n)) for n in range(192, 640, 16)), key=lambda pair: abs(pair[1] - 1e-3))


def block(step: Step, wait: Callable[[Any], Any], each_step: bool) -> tuple[float, float]:
    """Seconds a step, and the last result."""
    start = time.perf_counter()
    for left in reversed(range(STEPS)):
        pending = step()
        if each_step or not left:
            result = wait(pending)
    return (time.perf_counter() - start) / STEPS, float(result)


def compare(procs: Any, actors: Any, workload: Callable[[int, Average], Step], width: int) -> None:
    actors.build.call(workload, width).get()
    with procs.activate():
        torch.manual_seed(0)
        step = workload(width, lambda tensors: viceroy.reduce_(tensors, "gpus", "avg"))
        for each_step in (True, False):
            pairs = []
            for _ in range(ROUNDS + 1):
                theirs = block(actors.step.call, lambda call: call.get().item(gpus=0), each_step)
                ours = block(step, viceroy.inspect, each_step)
                if ours[1] != theirs[1]:
                    raise SystemExit(f"the results differ: {ours[1]} and {theirs[1]}")
                pairs.append((theirs[0], ours[0]))
            ratio = statistics.median(ours / theirs for theirs, ours in pairs[1:])
            seconds = statistics.median(theirs for theirs, _ in pairs[1:])
            kind = "fetched" if each_step else "queued"
            print(
                f"| {workload.__name__}, {kind} | {len(procs)} | {seconds * 1e3:.1f} ms "
                f"| {ratio:.3f}× |"
            )


def cost_of_an_operator(procs: Any) -> float:
    """Seconds of the controller's CPU, sending included."""
    with procs.activate():
        x = torch.rand(4) + 1
        viceroy.inspect(x)
        start = time.process_time()
        for _ in range(ROUNDS * 500):
            x = x + 1
        viceroy.inspect(x)
    return (time.process_time() - start) / (ROUNDS * 500)


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    width, seconds = width_for_a_millisecond()
    print(f"A product of two {width} by {width} matrices takes {seconds * 1e3:.2f} ms.\n")
    print("| Steps | Ranks | As an actor | Distributed tensors take |\n|---|---|---|---|")
    for ranks in (1, 2):
        procs = this_host().spawn_procs({"gpus": ranks})
        setup_torch_elastic_env(procs)
        actors = procs.spawn("by_hand", ByHand)
        for workload in (products, training):
            compare(procs, actors, workload, width)
        cost = cost_of_an_operator(procs)
        procs.stop().get()
    print(f"\nAn operator takes {cost * 1e6:.0f} µs of the controller's CPU.")


if __name__ == "__main__":
    main()
