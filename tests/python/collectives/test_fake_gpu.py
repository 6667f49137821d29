"""The stand-in keeps NCCL's contract. Viceroy has no part in these."""

import threading
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fake_gpu


def test_work_is_only_enqueued(gpu_ranks):
    def program(rank, join):
        join()
        dist.barrier()
        before = len(fake_gpu.waits())
        with fake_gpu.held():
            total = torch.full((2,), rank + 1.0, device="cuda")
            assert dist.group.WORLD.allreduce([total], blocking()) is None
            work = dist.all_reduce(total, async_op=True)
            copies = []
            work.get_future().add_done_callback(
                lambda done: copies.extend(map(to_host, done.value()))
            )
            work.wait()
            copies.append(to_host(total.div_(2) + 1))
            freed = weakref.ref(total.untyped_storage())
            assert not work.is_completed() and not fake_gpu.is_freed(freed)
            del total, work
            assert fake_gpu.is_freed(freed)
            assert all(copy.is_cpu and copy.isnan().all() for copy in copies)
        assert len(fake_gpu.waits()) == before
        torch.cuda.synchronize()
        assert len(fake_gpu.waits()) == before + 1
        return [copy.tolist() for copy in copies]

    def blocking():
        options = dist.AllreduceOptions()
        options.asyncOp = False
        return options

    def to_host(tensor):
        return tensor.to("cpu", non_blocking=True)

    # The callback's stream has lost the race with div_.
    assert gpu_ranks(2, program, hooks=False) == [[[3, 3], [4, 4]]] * 2


def test_batches_devices_and_captures(gpu_ranks):
    def program(rank, join):
        join()
        got = torch.zeros(1).to(rank + 1)
        batch = [
            dist.P2POp(dist.isend, got + rank + 5, 1 - rank),
            dist.P2POp(dist.irecv, got, 1 - rank),
        ]
        (work,) = dist.batch_isend_irecv(batch)
        work.wait()
        assert got.device == torch.device("cuda", rank + 1) and torch.cuda.current_device() == 0
        received, threads = got.item(), []
        leaf = torch.ones(1, requires_grad=True)
        leaf.register_hook(lambda _: threads.append(Path("/proc/thread-self/comm").read_text()))
        leaf.backward()
        assert threads == ["pt_autograd_0\n"]
        other = threading.Thread(target=pytest.raises, args=(RuntimeError, work.is_completed))
        capture = torch.cuda.graph(torch.cuda.CUDAGraph())
        with pytest.raises(RuntimeError, match="during capture"), capture:
            other.start()
            other.join()
        return received

    assert gpu_ranks(2, program, hooks=False) == [6, 5]


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_training_gives_the_losses_of_gloo(ranks, gpu_ranks, name):
    def program(rank, join):
        from torch.distributed.fsdp import fully_shard

        join()
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )
        model = (torch.nn.parallel.DistributedDataParallel if name == "ddp" else fully_shard)(model)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, 0.9), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(model(torch.randn(4, 8) + rank).square().mean())
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return [loss.item() for loss in losses]

    assert gpu_ranks(2, program, hooks=False) == ranks(2, program, hooks=False)
