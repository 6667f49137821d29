"""What a rank's ledger says of each collective."""

import threading

import pytest
import torch
import torch.distributed as dist

from viceroy.diagnosis import _readings


def functions_of(stack, definitions):
    while stack:
        yield definitions[stack]["frame"][2]
        stack = definitions[stack]["caller"]


@pytest.mark.also_on_fake_gpu(in_ci=True)
def test_an_entry_has_its_thread_its_stack_and_its_sizes_for_each_peer(world):
    def program(rank):
        def exchange():
            rows = [[1, 2], [2, 4]][rank]
            dist.all_to_all_single(torch.empty(sum(rows), 3), torch.ones(sum(rows), 3), rows, rows)
            dist.all_to_all_single(torch.empty(4, 2), torch.ones(4, 2))

        (thread := threading.Thread(target=exchange, name="experts")).start()
        thread.join()
        dist.recv(torch.empty(5), 0) if rank else dist.send(torch.ones(5), 1)

    world(2).run.call(program).get()
    _, reading = _readings.read().values()
    uneven, even, receive = reading.entries("collectives")
    sizes = [(each.sent, each.received) for each in (uneven, even, receive)]
    assert sizes == [([6, 12], [6, 12]), ([4, 4], [4, 4]), ([], [5])]
    assert uneven.thread_name == "experts" != receive.thread_name
    assert uneven.thread == even.thread != receive.thread
    stack = list(functions_of(uneven.stack, reading.definitions()))
    assert (stack[0], stack[-1]) == ("all_to_all_single", "Thread._bootstrap")
    assert any(name.endswith("exchange") for name in stack) and even.stack != uneven.stack
