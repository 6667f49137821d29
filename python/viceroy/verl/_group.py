"""VERL's own group does the binding, dispatch, padding and colocation. This one starts the workers
and sends their calls."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from verl.single_controller.ray import RayWorkerGroup

from viceroy._runtime.core import ownership
from viceroy.actor import HostMesh, ProcMesh, default_bootstrap_cmd
from viceroy.spmd import setup_torch_elastic_env
from viceroy.verl import _actors, _pools
from viceroy.verl._calls import call
from viceroy.verl._references import Reference, dispatch

_SET_BY_THE_GROUP = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


def _arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> _actors.Arguments:
    return dict([*enumerate(args), *kwargs.items()])


@dataclasses.dataclass(eq=False)
class _Handle:
    """One worker. As with Ray's handle, `handle.method.remote(...)` calls it."""

    _actors: Any
    _rank: int

    def __getattr__(self, method: str) -> Any:
        if method.startswith("__") and method != "__ray_call__":
            raise AttributeError(method)
        one = self._actors.slice(ranks=slice(self._rank, self._rank + 1))
        return SimpleNamespace(remote=lambda *a, **k: call(one, method, [_arguments(a, k)])[0])

    def __deepcopy__(self, memo: Any) -> "_Handle":
        return self


class WorkerGroup(RayWorkerGroup):  # type: ignore[misc]
    """Takes the arguments of `RayWorkerGroup`, and needs no Ray cluster.

    `hosts` has one host for each node of the pool, or one for all. By default they are those that
    an earlier group of the pool had, or else this one. `name_prefix` names the mesh."""

    _workers: list[_Handle]
    _master_addr: str | None
    _master_port: Any

    def __init__(self, *args: Any, hosts: HostMesh | None = None, **kwargs: Any) -> None:
        self._hosts = hosts
        self._name = kwargs.get("name_prefix") or "workers"
        self._asked_master = [kwargs.get(f"master_{x}") for x in ("addr", "port", "port_range")]
        super().__init__(*args, **kwargs)

    @property
    def actors(self) -> Any:
        """The mesh, for breakpoints, stacks and diagnosis. Each actor's `worker` is VERL's."""
        return self._workers[0]._actors

    def stop(self) -> None:
        """Stops the workers and their procs, for the groups that `spawn` has made of it too."""
        if owned := ownership.owned.get(self.actors._target.proc_mesh_id):
            target = owned.target
            ProcMesh(target, target.labels, target.route.ranks).stop().get()

    def _init_with_resource_pool(
        self, resource_pool: Any, ray_cls_with_init: Any, worker_env: Any = None, **options: Any
    ) -> None:
        if options["detached"]:
            raise ValueError("workers cannot be detached: they end with their controller")
        variables = {"WG_PREFIX": self.name_prefix, "WG_BACKEND": "ray"}
        variables["RAY_LOCAL_WORLD_SIZE"] = str(max(resource_pool.store, default=0))
        if protected := (_SET_BY_THE_GROUP | {*variables}) & {*(worker_env or {})}:
            raise ValueError(f"Cannot override protected system env: {protected}")
        # Libraries read these as they are imported. Ray too gives each worker one thread.
        early = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"), **(worker_env or {})}
        procs, ranks, gpus = _pools.spawn(
            resource_pool,
            self._hosts,
            self.use_gpu,
            name=f"{self._name}_procs",
            bootstrap_command=default_bootstrap_cmd().with_env(early),
        )
        self.resource_pool, self._world_size = resource_pool, resource_pool.world_size
        made = ray_cls_with_init
        cls = getattr(made.cls, "__ray_actor_class__", made.cls)
        try:
            setup_torch_elastic_env(ranks, *self._master(ranks))
            actors = ranks.spawn(
                self._name, _actors.class_for(cls), cls, made.args, made.kwargs, variables, gpus
            )
            actors.initialized.get()
        except BaseException:
            procs.stop(timeout=0).get()
            raise
        self._workers = [_Handle(actors, rank) for rank in range(len(actors))]
        self._worker_names = [f"{self._name}:{rank}" for rank in range(len(actors))]
        self._master_addr, self._master_port = self._workers[0].get_master_addr_port.remote().get()

    _init_with_subresource_pool = _init_with_resource_pool

    def _master(self, ranks: ProcMesh) -> tuple[Any, Any]:
        address, port, ports = self._asked_master
        if ports and address is None and port is None:
            finder = ranks.slice(ranks=0).spawn(f"{self._name}_ports", _actors.Ports)
            address, port = finder.find.call_one(range(*ports)).get()
            finder.stop().get()
        return address, port

    def _is_worker_alive(self, worker: _Handle) -> bool:
        ownership.catch_up()
        owned = ownership.owned.get(worker._actors._target.id)
        return owned is not None and worker._rank not in owned.down

    def _bind_worker_method(self, user_defined_cls: Any, func_generator: Callable[..., Any]) -> Any:
        def bind(*args: Any, dispatch_fn: Any, **kwargs: Any) -> Any:
            ours = functools.partial(dispatch, dispatch_fn)
            return func_generator(*args, dispatch_fn=ours, **kwargs)

        return super()._bind_worker_method(user_defined_cls, bind)

    def execute_all_async(self, method_name: str, *args: Any, **kwargs: Any) -> list[Reference]:
        size, given = self.world_size, (*args, *kwargs.values())
        each: list[tuple[Sequence[Any], dict[str, Any]]] = [(args, kwargs)] * size
        if all(isinstance(value, list) and len(value) == size for value in given):
            each = [
                ([x[rank] for x in args], {name: x[rank] for name, x in kwargs.items()})
                for rank in range(size)
            ]
        if self.fused_worker_used and method_name not in self.method_names:
            name = f"{self.sub_cls_name}_fwmn_{method_name}"
            each = [([name, *own], keywords) for own, keywords in each]
            method_name = self.fused_worker_execute_fn_name
        return call(self.actors, method_name, [_arguments(*own) for own in each])
