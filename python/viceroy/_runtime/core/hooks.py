"""How the debugger's parts follow the runtime, which knows nothing else of them.

A plugin is a module with any of these functions. They are loaded in every proc, so they import
little.

    before_fork()                            in the zygote: work that its procs need not repeat
    start_controller(), start_proc()         once, before any actor
    settings(mesh: Target) -> Any            in the spawner; pickled with the spawn
    observe(instance, settings)              on the actor's thread, before its constructor is
                                             unpickled; returns an ActorObserver or None. A watched
                                             script has no `runner`, and is running already
    mesh_started(mesh: Target)               in the spawner, once the mesh is listed; must not wait
    proc_down(mesh_id, rank, reason), actor_down(mesh_id, rank, reason)
                                             in the controller, for a death or a stop; must not wait
    forget_mesh(mesh_id)                     in the controller, some time after all of it stopped
    failed_actor_stopped(mesh_id)            in the process of an actor that had failed before
    script_ended(mesh_id)                    in a watched rank: let go of the program's objects
    finalizing()                             in a watched rank, after its exit handlers
    unwatched()                              in a watched rank whose watcher has gone, on any thread
    controller_class() -> type               the actor behind `debug_controller`
    folder_restored()                        the process's folder was removed; it is back, and empty
    explain(error, call: CallInfo)           in the caller, before it raises; may set the error's
                                             `ranks` and `trace`, and add notes
    waiting(call, seconds), waited(call)     each second that a call blocks, and when that ends
    stopping(target: Target | None)          in the caller, before it stops ranks; None at exit
    interrupted(call)                        at Ctrl-C in `get`
    diagnosed(event, reason, examined)       in the controller, after a diagnosis that nobody asked
                                             for: at a "stall", "timeout", "interrupt" or "signal"
    spiked(mark, steps_ago)                  in a rank whose loss or gradient has jumped, on the
                                             actor's thread; returns the path of a trace or None
    vitals_read(has_findings)                in the controller, after a new finding from the vitals,
                                             and before ranks that have vitals are stopped
    terminating()                            in the controller's handler of SIGTERM
    exiting(status)                          in the controller, if its exit status is known
    transfer(kind, what, owner)              as an RDMA transfer starts, for each owner (a proc mesh
                                             and a rank); returns a TransferFollower or None
"""

import functools
import importlib
import importlib.abc
import importlib.util
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from viceroy._runtime.messages.errors import RemoteFailure as RemoteFailure
from viceroy._runtime.messages.wire import Message as Message
from viceroy._runtime.messages.wire import Payload as Payload

if TYPE_CHECKING:
    from viceroy._runtime.core.instance import Instance
    from viceroy._runtime.core.targets import Target

_PLUGINS = {
    "collectives": "viceroy._collectives.plugin",
    "diagnosis": "viceroy.diagnosis._plugin",
    "stacks": "viceroy.stacks._plugin",
    "replay": "viceroy._replay.plugin",
    "debug": "viceroy._debugger.plugin",
    "vitals": "viceroy.vitals._plugin",
    "history": "viceroy.history._plugin",
    "watch": "viceroy._watch.plugin",
    "compare": "viceroy.compare._plugin",
}
"""By the names under which their settings travel, which traces hold."""
_TENSOR_PLUGIN = "viceroy.tensor._plugin"

tensor_class: type | None = None
"""That of distributed tensors, once the program can have any."""

type TransferState = Literal["issued", "waiting", "finished", "failed"]
"""A transfer that has started is "issued" while nobody waits for it."""
type TransferFollower = Callable[[TransferState], None]
REPLICAS_INPUT = "answer from the other replicas"
"""The recorder budgets these as it does the outputs of collectives."""
TRANSFER_INPUT = "reply to an RDMA transfer"
"""What a trace calls a transfer's outcome."""


@dataclass
class CallInfo:
    """A call, as its caller sees it. Ranks are those of the mesh as it was spawned."""

    target: "Target"
    method: str
    expected: int = 0
    answered: int = 0
    failures: dict[int, RemoteFailure] = field(default_factory=dict)
    is_script: bool = False
    """It stands for the whole run of a watched job, whose terminal is the job's own."""
    may_be_idle: bool = False
    """Its ranks are a framework's workers, which wait for tasks in the same call."""


class ActorObserver:
    """Follows one actor, on that actor's thread. Only the methods overridden are called."""

    def message_started(self, message: Message) -> None:
        """Before the payload is unpickled. The constructor's message is "__init__"."""

    def message_finished(self, message: Message, reply: Payload | None, value: Any) -> None:
        """Before the reply, if one is wanted, is sent."""

    def message_failed(self, message: Message, error: BaseException, notes: dict[str, Any]) -> None:
        """The error's frames are alive. `notes` reaches the caller in its `RemoteFailure`."""

    def sent(self, to: str, payload: Payload, value: Any) -> None:
        """A call out, a spawn or a port's value. `to` is the same in every run."""

    def ended(self) -> None:
        """After `__cleanup__`."""


def overriding(observers: Sequence[ActorObserver], name: str) -> list[Callable[..., None]]:
    unused = getattr(ActorObserver, name)
    return [getattr(each, name) for each in observers if getattr(type(each), name) is not unused]


@functools.cache
def plugins() -> dict[str, ModuleType]:
    return {name: importlib.import_module(module) for name, module in _PLUGINS.items()}


@functools.cache
def tensors() -> ModuleType:
    """What meshes and endpoints do with distributed tensors. Using it imports torch."""
    return importlib.import_module(_TENSOR_PLUGIN)


def guarded(function: Callable[..., Any], *args: Any) -> Any:
    """A fault in the debugger is reported, and never ends the job that it watches."""
    try:
        return function(*args)
    except Exception:
        report_fault()
        return None


def report_fault() -> None:
    """For the exception that is being handled, where `guarded` would cost too much."""
    print(f"viceroy: internal error, ignored:\n{traceback.format_exc()}", file=sys.stderr)


def run(hook: str, *args: Any) -> dict[str, Any]:
    """Calls `hook` in each plugin that has it, and returns their results by name."""
    having = [(name, plugin) for name, plugin in plugins().items() if hasattr(plugin, hook)]
    return {name: guarded(getattr(plugin, hook), *args) for name, plugin in having}


def observers_of(actor: "Instance") -> list[ActorObserver]:
    settings = actor.description.settings
    made = (
        guarded(plugin.observe, actor, settings.get(name))
        for name, plugin in plugins().items()
        if hasattr(plugin, "observe")
    )
    return [observer for observer in made if observer is not None]


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        self._name = name
        self._callback = callback
        self._finding = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_tell(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    guarded(self._callback, module)

            spec.loader.exec_module = execute_then_tell  # type: ignore[method-assign]
        return spec


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Runs `callback` on the module now, or right after its first import."""
    if module := sys.modules.get(name):
        callback(module)
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, callback))
