"""One actor reads another's buffer. Runs on Monarch and, under `viceroy run`, on Viceroy."""

import json
import re
import sys
from pathlib import Path

import measures
import numpy
from monarch.actor import Actor, endpoint, this_host
from monarch.rdma import RDMABuffer

import monarch


def resident(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


class End(Actor):
    @endpoint
    def allocate(self, size: int, value: int) -> None:
        self.memory = numpy.full(size, value, numpy.uint8)
        Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
        self.before = resident("VmRSS")

    @endpoint
    def lend(self) -> RDMABuffer:
        return RDMABuffer(memoryview(self.memory))

    @endpoint
    def read(self, buffer: RDMABuffer) -> float:
        target = memoryview(self.memory)
        seconds = measures.time_of_copy(lambda: buffer.read_into(target).get(), len(target))
        assert self.memory.min() == 1
        return seconds

    @endpoint
    def growth(self) -> int:
        return resident("VmHWM") - self.before

    @endpoint
    def memcpy(self) -> float:
        source = numpy.ones_like(self.memory)
        return measures.time_of_copy(lambda: numpy.copyto(self.memory, source), len(source))


def main(backend: str, *sizes: str) -> None:
    if backend:
        monarch.configure(rdma_backend=backend)
    figures: dict[str, list[float]] = {"read": [], "memory": [], "memcpy": []}
    procs = this_host().spawn_procs({"gpus": 2})
    for size in map(int, sizes):
        ends = procs.spawn(f"ends{size}", End)  # Each has a recorder's budget of its own.
        owner, reader = ends.slice(gpus=0), ends.slice(gpus=1)
        owner.allocate.call_one(size, 1).get()
        reader.allocate.call_one(size, 0).get()
        buffer = owner.lend.call_one().get()
        figures["read"].append(reader.read.call_one(buffer).get())
        figures["memory"].append(sum(ends.growth.call().get().values()))
        figures["memcpy"].append(reader.memcpy.call_one().get() if backend == "same_host" else 0)
    print("figures", json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
