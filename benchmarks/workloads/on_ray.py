from typing import Any

import measures
import ray


@ray.remote(num_cpus=0)
class Worker:
    def work(self, data: Any = None) -> int | None:
        return None if data is None else int(data[::4096].sum())


class Workers:
    def __init__(self, count: int) -> None:
        ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")
        self._actors = [Worker.remote() for _ in range(count)]
        self.call_one = self._actors[0].work.remote

    def wait(self, futures: list[Any]) -> None:
        ray.get(futures)

    def call_all(self) -> None:
        ray.get([actor.work.remote() for actor in self._actors])


if __name__ == "__main__":
    measures.main(Workers)
