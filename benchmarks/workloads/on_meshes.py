"""Runs unchanged on Monarch and, under `viceroy run`, on Viceroy."""

from typing import Any

import measures
from monarch.actor import Actor, endpoint, this_host


class Worker(Actor):
    @endpoint
    def work(self, data: Any = None) -> int | None:
        return None if data is None else int(data[::4096].sum())


class Workers:
    def __init__(self, count: int) -> None:
        self._mesh = this_host().spawn_procs({"gpus": count}).spawn("workers", Worker)
        self.call_one = self._mesh.slice(gpus=0).work.call_one

    def wait(self, futures: list[Any]) -> None:
        for future in futures:
            future.get()

    def call_all(self) -> None:
        list(self._mesh.work.call().get().values())


if __name__ == "__main__":
    measures.main(Workers)
