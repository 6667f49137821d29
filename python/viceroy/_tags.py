"""Stable names for Viceroy's own classes and functions, for the pickles in traces and saved jobs.

A tag is `module:name` as it was first released, and is all that a trace ever holds. Code is free to
move: give it a row here, or change its row if it has one.
"""

import functools
import importlib
import io
import pickle
from collections.abc import Buffer, Iterable
from operator import attrgetter
from types import FunctionType
from typing import Any

#: Where each tag is now, for those that have moved. A module's row serves all of its names, and a
#: row for `module:name` comes before it.
_HOMES = {
    "viceroy._runtime.channel": "viceroy._runtime.core.channel",
    "viceroy._runtime.connection": "viceroy._runtime.core.connection",
    "viceroy._runtime.dispatch": "viceroy._runtime.core.dispatch",
    "viceroy._runtime.endpoints": "viceroy._runtime.messages.endpoints",
    "viceroy._runtime.errors": "viceroy._runtime.messages.errors",
    "viceroy._runtime.future": "viceroy._runtime.core.future",
    "viceroy._runtime.hooks": "viceroy._runtime.core.hooks",
    "viceroy._runtime.hosts": "viceroy._runtime.core.hosts",
    "viceroy._runtime.instance": "viceroy._runtime.core.instance",
    "viceroy._runtime.launch": "viceroy._runtime.procs.launch",
    "viceroy._runtime.link": "viceroy._runtime.core.link",
    "viceroy._runtime.mirrors": "viceroy._runtime.code.mirrors",
    "viceroy._runtime.modules": "viceroy._runtime.code.modules",
    "viceroy._runtime.output": "viceroy._runtime.core.output",
    "viceroy._runtime.ownership": "viceroy._runtime.core.ownership",
    "viceroy._runtime.pickling": "viceroy._runtime.messages.pickling",
    "viceroy._runtime.places": "viceroy._runtime.machine.folders",
    "viceroy._runtime.points": "viceroy._runtime.messages.coordinates",
    "viceroy._runtime.remote_cells": "viceroy._runtime.core.remote_cells",
    "viceroy._runtime.script": "viceroy._runtime.code.script",
    "viceroy._runtime.services": "viceroy._runtime.core.services",
    "viceroy._runtime.sources": "viceroy._runtime.code.sources",
    "viceroy._runtime.supervision": "viceroy._runtime.core.supervision",
    "viceroy._runtime.targets": "viceroy._runtime.core.targets",
    "viceroy._runtime.waiting": "viceroy._runtime.core.waiting",
    "viceroy._runtime.wire": "viceroy._runtime.messages.wire",
    "viceroy._workspace:CondaEnvironment": "viceroy._monarch.inert_types:CondaEnvironment",
    "viceroy.actor._actor_mesh": "viceroy._meshes.actor_mesh",
    "viceroy.actor._controllers:DebugController": (
        "viceroy._debugger.session.controller_actor:DebugController"
    ),
    "viceroy.actor._controllers:DebugSessionInfo": (
        "viceroy._debugger.session.controller_actor:DebugSessionInfo"
    ),
    "viceroy.actor._endpoint": "viceroy._meshes.endpoint",
    "viceroy.actor._futures": "viceroy._runtime.core.coroutines",
    "viceroy.actor._host_mesh": "viceroy._meshes.host_mesh",
    "viceroy.actor._identity": "viceroy._runtime.messages.identity",
    "viceroy.actor._interface": "viceroy._meshes.interface",
    "viceroy.actor._logging": "viceroy._meshes.actor_logging",
    "viceroy.actor._mesh": "viceroy._meshes.mesh",
    "viceroy.actor._mock": "viceroy._meshes.mock",
    "viceroy.actor._private_paths:AddrType": "viceroy._monarch.inert_types:AddrType",
    "viceroy.actor._proc_mesh": "viceroy._meshes.proc_mesh",
    "viceroy.actor._superseded": "viceroy._meshes.replaced",
    "viceroy.actor._transport:ChannelTransport": "viceroy._monarch.inert_types:ChannelTransport",
    "viceroy.actor._value_mesh": "viceroy._meshes.value_mesh",
    "viceroy.collectives.meeting": "viceroy._collectives.store",
    "viceroy.debug.breakpoints": "viceroy._debugger.session.breakpoints",
    "viceroy.debug.results": "viceroy._debugger.session.results",
    "viceroy.debug.stopped": "viceroy._debugger.session.stopped",
    "viceroy.diagnosis.examine": "viceroy.diagnosis._examine",
    "viceroy.diagnosis.report": "viceroy.diagnosis._report",
    "viceroy.diagnosis.trace_events": "viceroy.diagnosis._trace_events",
    "viceroy.job._claims": "viceroy._jobs.claims",
    "viceroy.job._for_scripts": "viceroy._launch.job_from_flags",
    "viceroy.job._holding": "viceroy._jobs.holding",
    "viceroy.job._hostfile": "viceroy._runtime.machine.hostfile",
    "viceroy.job._job": "viceroy._jobs.job",
    "viceroy.job._job:MeshAdminConfig": "viceroy._monarch.inert_types:MeshAdminConfig",
    "viceroy.job._job:TelemetryConfig": "viceroy._monarch.inert_types:TelemetryConfig",
    "viceroy.job._launcher": "viceroy._jobs.launcher",
    "viceroy.job._per_host": "viceroy._jobs.per_host",
    "viceroy.job._pod_template": "viceroy._jobs.pod_template",
    "viceroy.replay._adapters.async_save": "viceroy._replay.adapters.async_save",
    "viceroy.replay._adapters.data_parallel": "viceroy._replay.adapters.data_parallel",
    "viceroy.replay._adapters.datasets": "viceroy._replay.adapters.datasets",
    "viceroy.replay._adapters.datasets:Items": "viceroy._replay.inputs.listings:recorded",
    "viceroy.replay._adapters.deepspeed": "viceroy._replay.adapters.deepspeed",
    "viceroy.replay._adapters.hub": "viceroy._replay.adapters.hub",
    "viceroy.replay._adapters.memmap": "viceroy._replay.adapters.memmap",
    "viceroy.replay._adapters.torchdata": "viceroy._replay.adapters.torchdata",
    "viceroy.replay._format.attachments": "viceroy._replay.format.attachments",
    "viceroy.replay._format.comparison": "viceroy._replay.format.comparison",
    "viceroy.replay._format.digest": "viceroy._replay.format.digest",
    "viceroy.replay._format.files": "viceroy._replay.format.files",
    "viceroy.replay._format.records": "viceroy._replay.format.records",
    "viceroy.replay._format.weights_files": "viceroy._replay.format.weights_files",
    "viceroy.replay._format.writer": "viceroy._replay.format.writer",
    "viceroy.replay._inputs.environment": "viceroy._replay.inputs.environment",
    "viceroy.replay._inputs.filesystem": "viceroy._replay.inputs.filesystem",
    "viceroy.replay._inputs.gpu": "viceroy._replay.inputs.gpu",
    "viceroy.replay._inputs.journal": "viceroy._replay.inputs.journal",
    "viceroy.replay._inputs.revisions": "viceroy._replay.inputs.revisions",
    "viceroy.replay._inputs.tasks": "viceroy._replay.inputs.tasks",
    "viceroy.replay._state.ambient": "viceroy._replay.state.process_state",
    "viceroy.replay._state.cells": "viceroy._replay.state.cells",
    "viceroy.replay._state.failure": "viceroy._replay.state.failure",
    "viceroy.replay._state.gradients": "viceroy._replay.state.gradients",
    "viceroy.replay._state.layer": "viceroy._replay.state.layer",
    "viceroy.replay._state.owncode": "viceroy._replay.state.own_code",
    "viceroy.replay._state.progress": "viceroy._replay.inputs.progress",
    "viceroy.replay._state.step_checkpoint": "viceroy._replay.state.step_checkpoint",
    "viceroy.replay._state.step_checkpoint:_refill_now": (
        "viceroy._replay.state.unchanged:refill_now"
    ),
    "viceroy.replay.anchors": "viceroy._replay.state.anchors",
    "viceroy.replay.checkpoint": "viceroy._replay.state.checkpoint",
    "viceroy.replay.checkpoint:_anchor": "viceroy._replay.state.checkpoint:anchor",
    "viceroy.replay.checkpoint:_refill": "viceroy._replay.state.checkpoint:refill",
    "viceroy.replay.export": "viceroy._replay.export",
    "viceroy.replay.frames": "viceroy._replay.state.frames",
    "viceroy.replay.launch": "viceroy._replay.play.launch",
    "viceroy.replay.manifest": "viceroy._replay.format.manifest",
    "viceroy.replay.peers": "viceroy._replay.inputs.peers",
    "viceroy.replay.peers:unconnected_source": "viceroy._replay.state.handles:unconnected_source",
    "viceroy.replay.result": "viceroy._replay.format.result",
    "viceroy.replay.saving": "viceroy._replay.record.saving",
    "viceroy.replay.settings": "viceroy._replay.settings",
    "viceroy.replay.tape": "viceroy._replay.format.tape",
    "viceroy.replay.taps": "viceroy._replay.inputs.taps",
    "viceroy.replay.taps:_Listing": "viceroy._replay.inputs.listings:SavedListing",
    "viceroy.replay.tensors": "viceroy._replay.format.tensors",
    "viceroy.replay.training": "viceroy._replay.inputs.training",
    "viceroy.replay.values": "viceroy._replay.format.values",
    "viceroy.replicas._handle": "viceroy._replication.handle",
    "viceroy.replicas._placement": "viceroy._replication.placement",
    "viceroy.replicas._records": "viceroy._replication.records",
    "viceroy.replicas._relay": "viceroy._replication.relay",
    "viceroy.replicas._supervisor": "viceroy._replication.supervisor",
    "viceroy.spmd._flags:Launch": "viceroy._launch.old_traces:Launch",
    "viceroy.spmd._flags:Options": "viceroy._launch.old_traces:Options",
    "viceroy.spmd._network": "viceroy._collectives.network",
    "viceroy.spmd._torchrun": "viceroy._launch.old_traces",
    "viceroy.stacks._frames": "viceroy._reports.frames",
}
_TAGS = {home: tag for tag, home in _HOMES.items()}


def _translate(table: dict[str, str], module: str, name: str) -> str:
    return table.get(f"{module}:{name}") or f"{table.get(module, module)}:{name}"


@functools.cache
def resolve(tag: str) -> Any:
    """Traces name this function, so it alone must stay where it is."""
    module, _, name = _translate(_HOMES, *tag.split(":")).partition(":")
    return attrgetter(name)(importlib.import_module(module))


def reduce(value: Any) -> tuple[Any, ...] | None:
    """For `Pickler.reducer_override`. None for what is not ours, or is its own tag."""
    if type(value) is not FunctionType and not issubclass(type(value), type):
        return None
    module, name = str(value.__module__), value.__qualname__
    if not module.startswith("viceroy.") or "<" in name:  # What is local is pickled by value.
        return None
    tag = _translate(_TAGS, module, name)
    return None if tag == f"{module}:{name}" else (resolve, (tag,))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return reduce(value) or NotImplemented


def dumps(value: Any) -> bytes:
    """A plain pickle that later releases can load."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("viceroy."):
            return resolve(f"{module}:{name}")
        if module.startswith("cloudpickle.") and name == "subimport":
            # With a function, cloudpickle saves the submodules that its code seems to name.
            return lambda named: importlib.import_module(_HOMES.get(named) or named)
        return super().find_class(module, name)

    def persistent_load(self, loaded: Any) -> Any:
        """Only a persistent id can stand for a list or a dict. Ours unpickle as the value."""
        return loaded


def loads(data: Buffer, *, buffers: Iterable[Any] = ()) -> Any:
    """Unpickles what any release has stored."""
    return _Unpickler(io.BytesIO(data), buffers=buffers).load()
