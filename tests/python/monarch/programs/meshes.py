"""Shapes: host, proc, actor and value meshes, their points, and the names that modules have."""

import asyncio
import importlib
import os
import pickle
import sys

import monarch.actor
from checks import check, outcome, report
from monarch._rust_bindings.monarch_hyperactor.host_mesh import BootstrapCommand
from monarch._rust_bindings.monarch_hyperactor.shape import Shape, Slice
from monarch.actor import (
    Actor,
    ChannelTransport,
    Extent,
    HostMesh,
    Point,
    ProcId,
    ProcMesh,
    Uid,
    ValueMesh,
    context,
    current_rank,
    current_size,
    default_bootstrap_cmd,
    enable_transport,
    endpoint,
    this_host,
    this_proc,
)

import monarch


class Where(Actor):
    def __init__(self):
        self.constructed_at = dict(current_rank())

    @endpoint
    def rank(self):
        return context().actor_instance.rank.rank

    @endpoint
    def place(self):
        return str(current_rank()), current_size(), str(context().actor_instance.rank)

    @endpoint
    def first_place(self):
        return self.constructed_at

    @endpoint
    def evaluate(self, function):
        return outcome(function)


def ranks(mesh):
    return mesh.sizes, list(mesh.rank.call().get().values())


def evaluate(function):
    return actors.slice(hosts=1, gpus=0).evaluate.call_one(function).get()


def me():
    return context().actor_instance


def exported(module, names):
    module = importlib.import_module(module)
    return [name for name in names.split() if not hasattr(module, name)]


check(lambda: enable_transport("carrier pigeon"))
check(lambda: enable_transport("ipc"))
host = this_host()
procs = host.spawn_procs({"hosts": 2, "gpus": 2}, name="grid")
actors = procs.spawn("where", Where)
check(lambda: enable_transport(ChannelTransport.Unix))
check(lambda: enable_transport("tcp"))
check(lambda: sorted(name for name in dir(ChannelTransport) if name[0].isupper()))

check(lambda: (host.sizes, len(host), host.size(), str(host.extent), isinstance(host, HostMesh)))
check(lambda: (host.initialized.get(), procs.initialized.get(), actors.initialized.get()))
check(lambda: (this_proc().sizes, this_proc().host_mesh.sizes, isinstance(procs, ProcMesh)))
check(lambda: (procs.sizes, len(procs), procs.size(), procs.size("gpus"), str(procs.extent)))
check(lambda: procs.size(["hosts", "gpus"]))
check(lambda: procs.size("nope"))
check(lambda: procs.host_mesh)
check(lambda: procs.slice(hosts=1, gpus=1).host_mesh.sizes)
check(lambda: pickle.loads(pickle.dumps(procs.extent)).sizes)
check(lambda: isinstance(actors, Actor))

check(lambda: ranks(actors))
check(lambda: ranks(actors.slice()))
check(lambda: ranks(actors.slice(gpus=1)))
check(lambda: ranks(actors.slice(gpus=slice(1, 2))))
check(lambda: ranks(actors.slice(gpus=1, hosts=0)))
check(lambda: actors.slice(nope=0))
check(lambda: actors.slice(gpus=2))
check(lambda: actors.slice(gpus=-1))
check(lambda: actors.slice(gpus="0"))
check(lambda: actors.slice(gpus=[0, 1]))
check(lambda: actors.slice(gpus=None))
line = actors.flatten("all")
check(lambda: ranks(line))
check(lambda: ranks(line.slice(all=slice(None, None, 2))))
check(lambda: ranks(line.slice(all=slice(1, None, 2))))
check(lambda: ranks(line.slice(all=slice(0, 4, 3))))
check(lambda: ranks(line.slice(all=slice(2, 99))))
check(lambda: ranks(line.slice(all=slice(-2, None))))
check(lambda: ranks(line.slice(all=slice(None, -1))))
check(lambda: line.slice(all=slice(2, 2)).sizes)
check(lambda: line.slice(all=slice(7, 9)).sizes)
check(lambda: line.slice(all=slice(None, None, -1)).sizes)
check(lambda: line.slice(all=slice(0, 4, 0)).sizes)
check(lambda: ranks(actors.slice(gpus=1).flatten("all")))
check(lambda: ranks(actors.slice(hosts=1).flatten("all")))
check(lambda: line.slice(all=slice(0, 4, 2)).flatten("even").sizes)
check(lambda: ranks(actors.slice(hosts=1, gpus=1).flatten("all")))
check(lambda: ranks(line.split(all=("dp", "tp"), tp=2).slice(tp=1)))
check(lambda: line.split(all=("a", "b", "c"), a=2, c=1).sizes)
check(lambda: line.split(all=("dp", "tp"), dp=2, tp=2).sizes)
check(lambda: line.split(all=("dp", "tp")))
check(lambda: line.split(all=("dp", "tp"), tp=3))
check(lambda: line.split(all=("dp", "tp"), dp=4, tp=2))
check(lambda: line.split(all=("dp", "tp"), tp=2, pp=2))
check(lambda: line.split(nope=("dp", "tp"), tp=2))
check(lambda: actors.split(gpus=("hosts", "tp"), tp=2).sizes)
check(lambda: ranks(actors.rename(gpus="tp", hosts="dp").slice(dp=1)))
check(lambda: actors.rename(gpus="hosts", hosts="gpus").sizes)
check(lambda: actors.rename(nope="tp"))

check(lambda: actors.slice(hosts=1, gpus=1).place.call_one().get())
check(lambda: list(actors.slice(gpus=1).place.call().get().values()))
check(lambda: line.place.call().get().item(all=2))
check(lambda: list(actors.first_place.call().get().values()))
column = procs.slice(gpus=1).rename(hosts="dp").spawn("column", Where)
check(lambda: list(column.place.call().get().values()))
check(lambda: evaluate(lambda: (this_proc().sizes, this_host().sizes, me().proc.sizes)))
check(lambda: evaluate(lambda: (me().proc_mesh.sizes, me().name, me().class_name)))
check(lambda: evaluate(lambda: (me().creator.name, me().creator.rank.rank)))
check(lambda: evaluate(lambda: monarch.actor.current_actor_name() == str(me().actor_id)))
check(lambda: evaluate(lambda: ("where" in str(me().actor_id), me().actor_id.actor_name)))
check(lambda: evaluate(lambda: (type(me().proc_id), me().actor_id.label, me().actor_id.is_root)))
check(lambda: evaluate(lambda: me().actor_id.proc_id == me().proc_id))
check(lambda: evaluate(lambda: str(me())))
check(lambda: evaluate(lambda: sys.stdout.line_buffering))
check(lambda: evaluate(lambda: __import__("multiprocessing").get_start_method()))
check(lambda: evaluate(lambda: os.environ.get("CUDA_VISIBLE_DEVICES")))
check(lambda: evaluate(lambda: outcome(procs.stop().get)))
check(lambda: (str(current_rank()), current_size(), me().name, me().class_name, me().creator))

values = actors.rank.call().get()
check(lambda: (type(values).__name__, len(values), values.sizes, values.size("gpus")))
check(lambda: repr(values))
check(lambda: [(dict(point), value) for point, value in values])
check(lambda: [(point.rank, value) for point, value in values.slice(gpus=1).items()])
check(lambda: (values.item(hosts=1, gpus=0), values.get(3), values.slice(hosts=1).get(0)))
check(lambda: values.slice(hosts=1, gpus=0).item())
check(lambda: values.item(gpus=0))
check(lambda: values.item(hosts=0, gpus=0, nope=0))
check(lambda: values.item(hosts=0, gpus=2))
check(lambda: values.get(4))
check(lambda: values[0])
check(lambda: type(values.values()).__name__ == "list")
check(lambda: values.flatten("all").split(all=("a", "b"), b=2).rename(a="c").item(c=1, b=1))
check(lambda: evaluate(lambda: list(values.slice(gpus=1).values())))
shape = Shape(["a", "b"], Slice.new_row_major([2, 2]))
check(lambda: ValueMesh(shape, list("wxyz")).item(a=1, b=0))
check(lambda: ValueMesh(shape, [1]))
check(lambda: list(ValueMesh.from_indexed(shape, [(3, "z"), *enumerate("abcd")]).values()))
check(lambda: (shape.labels, shape.ranks(), len(shape), shape.ndslice.strides, str(shape.extent)))
check(lambda: (shape.coordinates(2), shape.at("a", 1).ranks(), shape.index(b=1).ranks()))
check(lambda: (shape.select("b", slice(1, 2)).ranks(), Shape.unity().labels))
check(lambda: list(Slice(offset=1, sizes=[2, 2], strides=[4, 1])))

extent = Extent(["hosts", "gpus"], [2, 4])
point = Point(6, extent)
check(lambda: (str(extent), repr(extent), extent.labels, extent.sizes, extent.nelements))
check(lambda: (dict(extent), len(extent), list(extent), extent["gpus"], "gpus" in extent))
check(lambda: extent["nope"])
check(lambda: (extent == Extent(["hosts", "gpus"], [2, 4]), extent == Extent(["a"], [8])))
check(lambda: extent == Extent(["gpus", "hosts"], [4, 2]))
check(lambda: Extent(["a"], [1, 2]))
check(lambda: (str(point), repr(point), point.rank, dict(point), len(point), point.size("gpus")))
check(lambda: (point["hosts"], list(point.values()), str(point.extent)))
check(lambda: point.get("nope", 9))
check(lambda: point["nope"])
check(lambda: point.size("nope"))
check(lambda: (point == Point(6, extent), point == Point(5, extent)))
check(lambda: point == {"hosts": 1, "gpus": 2})
check(lambda: len({point, Point(6, extent)}))
check(lambda: str(pickle.loads(pickle.dumps(point))))
check(lambda: dict(Point(8, extent)))
check(lambda: ranks(actors.slice(**Point(2, actors.extent))))

check(lambda: (Uid.instance("a").label, Uid.instance("a") == Uid.instance("a")))
check(lambda: (Uid.anonymous().label, Uid.anonymous().is_instance, Uid.anonymous().is_singleton))
check(lambda: (Uid.from_string("name").is_singleton, Uid.from_string("name").label))
check(lambda: Uid.instance_from_value(7, "a").instance_value)
uid = Uid.instance("worker")
check(lambda: (Uid.from_string(str(uid)) == uid, ProcId(uid).label, ProcId(uid).uid == uid))
check(lambda: ProcId.from_string(str(ProcId(uid))) == ProcId(uid))


def set_variable():
    os.environ["BOOTSTRAPPED"] = "sync"


async def set_variable_later():
    await asyncio.sleep(0)
    os.environ["BOOTSTRAPPED"] = "async"


def in_new_procs(function, per_host=None, on=host, **options):
    new = on.spawn_procs(per_host, **options)
    try:
        return new.sizes, list(new.spawn("w", Where).evaluate.call(function).get().values())
    finally:
        new.stop().get()


def variables():
    return [os.environ.get(name) for name in ("BOOTSTRAPPED", "ADDED", "REMOVED")]


def command_for(point):
    return default_bootstrap_cmd().with_env({"ADDED": str(point["gpus"])})


command = default_bootstrap_cmd()
check(lambda: (isinstance(command, BootstrapCommand), command.program == sys.executable))
check(lambda: (command.with_env({"A": "1"}).env["A"], "A" in command.env, command.inherit_env))
os.environ["REMOVED"] = "no"
command = command.with_env({"ADDED": "yes", "REMOVED": None})
check(lambda: in_new_procs(variables, bootstrap=set_variable, bootstrap_command=command))
same_python = host.with_python_executable(sys.executable)
check(lambda: in_new_procs(variables, {"a": 1}, same_python, bootstrap=set_variable_later))
check(lambda: in_new_procs(variables, {"gpus": 2}, bootstrap_command=command_for))
check(lambda: host.spawn_procs({"gpus": 2}, proc_bind=[{"cpus": "0"}]))
check(lambda: host.spawn_procs(4))
check(lambda: host.flatten("gpus").spawn_procs({"gpus": 1}))

# The names that are missing from each module.
SOURCE, RUST = "monarch._src.actor", "monarch._rust_bindings.monarch_hyperactor"
check(lambda: exported("monarch", "configure configured get_global_config get_runtime_config"))
check(lambda: exported(f"{SOURCE}.actor_mesh", "ActorMesh Channel Port PortReceiver ValueMesh"))
check(lambda: exported(f"{SOURCE}.telemetry", "TracingForwarder"))
check(lambda: exported(f"{SOURCE}.mock", "patch_actor"))
check(lambda: exported(f"{SOURCE}.bootstrap", "attach_to_workers"))
check(lambda: exported(f"{SOURCE}.host_mesh", "HostMesh this_host this_proc"))
check(lambda: exported(f"{SOURCE}.proc_mesh", "ProcMesh get_or_spawn_controller"))
check(lambda: exported(f"{SOURCE}.endpoint", "Endpoint endpoint"))
check(lambda: exported(f"{SOURCE}.future", "Future"))
check(lambda: exported(f"{RUST}.channel", "ChannelTransport"))
check(lambda: exported(f"{RUST}.supervision", "SupervisionError MeshFailure"))
check(lambda: exported("monarch.actor.concurrent", "concurrent_endpoint"))
check(lambda: exported("monarch.tools.network", "AddrType"))
for module in map(importlib.import_module, ("monarch.actor", "monarch.config", "monarch.spmd")):
    for name in sorted(module.__all__):
        report(
            f"{module.__name__.rpartition('.')[2]}.{name} is callable",
            callable(getattr(module, name)),
        )
