"""VERL workers with a method for each way of dispatching, and a program that uses them all."""

import asyncio
import os
import tempfile
import time

import numpy
import pytest
import ray
import torch
import torch.distributed as dist
from verl import DataProto
from verl.protocol import DataProtoFuture
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import (
    Dispatch,
    Execute,
    make_nd_compute_dataproto_dispatch_fn,
    register,
)
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool
from verl.single_controller.ray.base import (
    create_colocated_worker_cls,
    create_colocated_worker_cls_fused,
    merge_resource_pool,
    split_resource_pool,
)


def with_halves(group, *args, **kwargs):
    return [[x[0], x[1]] for x in args], kwargs


class Scaler(Worker):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.notes = factor, []
        self._register_dispatch_collect_info("pair", 0, is_collect=self.rank == 1)

    def _scaled(self, data):
        data.batch["x"] = data.batch["x"] * self.factor + self.rank
        return data

    @register(Dispatch.ONE_TO_ALL)
    def place(self, word):
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "RAY_LOCAL_WORLD_SIZE", "COLOUR")
        return word, self.factor, [os.environ.get(name) for name in names], torch.get_num_threads()

    @register(Dispatch.ALL_TO_ALL)
    def total(self, number):
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        total = torch.tensor(10 // number)
        dist.all_reduce(total)
        return total.item()

    @register(Dispatch.ALL_TO_ALL, Execute.RANK_ZERO)
    def first(self, items):
        return self.rank, items

    @register(Dispatch.DP_COMPUTE)
    def own(self, number, plus):
        return number * self.factor + plus

    @register(Dispatch.DP_COMPUTE_PROTO)
    def scale(self, data):
        return self._scaled(data)

    @register(Dispatch.DP_COMPUTE_PROTO, blocking=False)
    def scale_later(self, data):
        return self._scaled(data)

    @register(Dispatch.DP_COMPUTE_PROTO, materialize_futures=False)
    def scale_future(self, future):
        return self._scaled(future.get())

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def rank_later(self):
        return self.rank

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def hold_rank_one(self, path):
        while self.rank == 1 and not os.path.exists(path):
            time.sleep(0.01)
        return DataProto.from_dict({"x": torch.tensor([[self.rank + 1.0]])})

    @register(Dispatch.DP_COMPUTE, blocking=False)
    def note(self, *items):
        self.notes += [each if isinstance(each, list) else len(each) for each in items]
        return self.notes

    @register(Dispatch.DP_COMPUTE_METRIC)
    def measure(self, data):
        return {"sum": data.batch["x"].sum().item()}

    @register(make_nd_compute_dataproto_dispatch_fn("pair"))
    def scale_by_mesh(self, data):
        return self._scaled(data)

    @register({"dispatch_fn": with_halves, "collect_fn": lambda group, results: sum(results)})
    def custom(self, number):
        return number * self.factor


class Waiter(Worker):
    def __init__(self):
        super().__init__()
        self.event = asyncio.Event()

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    async def wait(self):
        return await self.event.wait()

    @register(Dispatch.ONE_TO_ALL)
    def release(self):
        self.event.set()


def batch(rows, **options):
    tensors = {
        "x": torch.arange(rows * 3.0).view(rows, 3),
        "half": torch.ones(2, rows, dtype=torch.bfloat16).T,
        "mask": torch.arange(rows) % 2 == 0,
    }
    names = {"name": numpy.array([f"row {row}" for row in range(rows)], dtype=object)}
    return DataProto.from_dict(tensors, names, {"step": 3}, **options)


def plain(data):
    columns = {name: (each.dtype, each.tolist()) for name, each in data.batch.items()}
    return columns, data.non_tensor_batch["name"].tolist(), data.meta_info


def pool():
    return RayResourcePool([2], use_gpu=False, max_colocate_count=1)


def scaler(factor):
    return RayClassWithInitArgs(ray.remote(Scaler), factor)


def every_mode(make):
    group = make(pool(), scaler(2), worker_env={"COLOUR": "red"})
    return {
        "one to all": group.place("word"),
        "all to all": group.total([1, 2]),
        "rank zero": group.first([1, 2]),
        "dp": group.own([1, 2], plus=[10, 20]),
        "proto": plain(group.scale(batch(4))),
        "padded": plain(group.scale(batch(3, auto_padding=True))),
        "with a function": plain(group.execute_with_func_generator(Scaler._scaled, batch(4))),
        "metric": group.measure(batch(4)),
        "by mesh": plain(group.scale_by_mesh(batch(4))),
        "custom": group.custom((1, 5)),
        "later": plain(group.scale_later(batch(4)).get()),
        "chained": plain(group.scale(group.scale_later(group.scale_later(batch(4))))),
        "a future": plain(group.scale_future(group.scale_later(batch(4)))),
        "references": ray.get(group.rank_later(), timeout=60),
        "as arguments": group.own(group.rank_later(), plus=[0, 0]),
        "a handle": ray.get(group.workers[1].own.remote(1, 1)),
        "a function": ray.get(group.workers[1].__ray_call__.remote(lambda self: self.rank)),
        "in a list": group.execute_func_rank_zero(lambda x: ray.get(x), group.rank_later()),
        "a copy": ray.cloudpickle.loads(ray.cloudpickle.dumps(group)).own([1, 2], plus=[0, 0]),
        "overlapped": overlapped(group),
    }


def overlapped(group):
    """Rank 1 goes on only at the end, so a call that waited for it would never return."""
    with tempfile.TemporaryDirectory() as folder:
        held = group.hold_rank_one(f"{folder}/go")
        seen = [[len(each) for each in ray.wait(held)], ray.get(held[0]).batch["x"].item()]
        changed = ["as it was sent"]
        group.note(held[::-1], [changed, changed])
        changed.clear()
        last = group.note([["second"], ["second"]])
        chained = group.scale_later(DataProtoFuture.concat(held))
        with pytest.raises(ray.exceptions.GetTimeoutError):
            ray.get(last[0], timeout=0.05)
        seen.append(ray.wait(last, timeout=0)[0])
        open(f"{folder}/go", "w").close()

        async def awaited():
            return await asyncio.gather(*last)

        return seen, asyncio.run(awaited()), chained.get().batch["x"].tolist()


def split_and_merged(make):
    parts = split_resource_pool(RayResourcePool([3], use_gpu=False, max_colocate_count=1), [1, 2])
    merged = merge_resource_pool(*(RayResourcePool([1], False, None, 1) for _ in range(2)))
    groups = [make(each, scaler(2)) for each in (parts[1], merged)]
    return [(group.place("part"), group.total([1, 2])) for group in groups]


def colocated(make):
    results = []
    for combine in (create_colocated_worker_cls, create_colocated_worker_cls_fused):
        roles = {"actor": scaler(2), "critic": scaler(3)}
        groups = make(pool(), combine(roles)).spawn(roles.keys())
        results.append(plain(groups["critic"].scale(groups["actor"].scale_later(batch(4)))))
        results.append([groups[role].place(role) for role in roles])
    return results


def interleaved(make):
    group = make(pool(), RayClassWithInitArgs(ray.remote(Waiter)))
    waiting = group.wait()
    group.release()
    return ray.get(waiting, timeout=60)
