"""What is particular to GPUs. The suite in test_behaviour.py runs on them too."""

import pytest

from viceroy import rdma

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("rdma.local_device() == 'cpu'", reason="needs a CUDA device"),
]
CYCLES = 500_000_000  # A fraction of a second.


def test_transfers_follow_the_work_queued_at_both_ends(plane, owner):
    import torch

    def lend(worker):
        worker.stream = torch.cuda.Stream()
        with torch.cuda.stream(worker.stream):
            worker.memory = torch.zeros(1000, device="cuda")
            return rdma.RDMABuffer(worker.memory)

    def update_slowly(worker):
        with torch.cuda.stream(worker.stream):
            torch.cuda._sleep(CYCLES)
            worker.memory.fill_(1)

    if plane.device == "cpu":
        pytest.skip("host memory has no stream")
    buffer, local = owner(lend), torch.zeros(1000, device="cuda")
    buffer.read_into(local).get()
    owner(update_slowly)
    buffer.read_into(local).get()
    assert local.sum().item() == 1000

    torch.cuda._sleep(CYCLES)
    buffer.write_from(local.fill_(2)).get()
    assert owner(lambda worker: worker.memory.sum().item()) == 2000


def test_one_host_maps_pieces_of_an_allocation_and_stages_the_rest(remote):
    import torch

    def lend(worker):
        tensors = [torch.full((100,), float(n), device="cuda") for n in range(3)]
        return [*map(rdma.RDMABuffer, tensors), rdma.RDMABuffer(torch.full((100,), 3.0))]

    buffers = remote("owner")(lend)
    for device in ("cuda", "cpu"):
        target = torch.empty(4, 100, device=device)
        for row, buffer in zip(target, buffers, strict=True):
            buffer.read_into(row).get()
        assert target.mean(1).tolist() == [0, 1, 2, 3]
    routes = [buffer.route(target.cuda()).get().backend for buffer in buffers]
    assert routes == ["cuda_ipc"] * 3 + ["same_host"]


def test_memory_that_cannot_be_mapped_goes_another_way(remote):
    import torch

    def lend(worker):
        torch.cuda.memory._set_allocator_settings("expandable_segments:True")
        return rdma.RDMABuffer(torch.ones(100, device="cuda"))

    buffer, target = remote("owner")(lend), torch.zeros(100, device="cuda")
    buffer.read_into(target).get()
    assert target.sum().item() == 100
    assert "cuda_ipc" in buffer.route(target).get().passed_over


def test_record_stream_holds_back_memory_that_was_lent():
    import torch

    tensor, side = torch.ones(1 << 20, device="cuda"), torch.cuda.Stream()
    address, buffer = tensor.data_ptr(), rdma.RDMABuffer(tensor)
    with torch.cuda.stream(side):
        torch.cuda._sleep(CYCLES)
    tensor.record_stream(side)
    buffer.drop().get()
    del tensor
    assert torch.ones(1 << 20, device="cuda").data_ptr() != address
