"""What the adapter asks of the controller's Python side."""

import json
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from viceroy._debugger.inspect import frames
from viceroy._runtime.code import sources
from viceroy._runtime.core import connection, targets
from viceroy._views import alerts, states

if TYPE_CHECKING:
    from viceroy.top import Monitor


class Program:
    """Each method but `ask` answers the adapter's question of that name, on one of its threads."""

    def __init__(self) -> None:
        self.may_start = threading.Event()
        self.on_hang_up: Callable[[], None] | None = None
        self._alert = alerts.latest  # One from before the editor came may be over.
        self._monitor: tuple[list[int], Monitor] | None = None  # With the ids of its meshes.

    def ask(self, question: str, arguments: str) -> str:
        return json.dumps(getattr(self, question)(**json.loads(arguments)))

    def configured(self) -> None:
        self.may_start.set()

    def closing(self) -> None:
        if act := self.on_hang_up:
            act()

    def alert(self) -> dict[str, Any]:
        """The diagnosis of a stall, if there has been one since the last time."""
        earlier, self._alert = self._alert, alerts.latest
        return self._alert.to_json() if self._alert and self._alert is not earlier else {}

    def runs_user_code(self) -> bool:
        """Not in a kernel between cells, and never in a watcher."""
        return bool(frames.stack(sys._current_frames().get(threading.main_thread().ident or 0)))

    def cell(self, text: str) -> str:
        """The file name that the kernel gives a cell with this text, now or once it is run."""
        if sources.cell_file is None:
            raise ValueError("this program is not a notebook, so it has no cells")
        file = sources.cell_file(text)
        if file not in sources.known():
            sources.register(file, text)
        return file

    def modules(self, start: int, count: int) -> dict[str, Any]:
        # Not `getattr`, which makes lazy modules load.
        files = {
            name: object.__getattribute__(module, "__dict__").get("__file__")
            for name, module in sorted(sys.modules.copy().items())
            if issubclass(type(module), type(sys))
        }
        modules = [
            {"id": name, "name": name, "path": file}
            for name, file in files.items()
            if isinstance(file, str) and file.endswith(".py")
        ]
        return {"modules": modules[start:][: count or None], "totalModules": len(modules)}

    def activity(self) -> dict[str, Any]:
        """By mesh and rank, the state that `%top` shows and its endpoint. And each state's tone."""
        from viceroy._reports.meshes import numbered
        from viceroy.top import Monitor

        live = targets.meshes() if connection.active() else []
        meshes = numbered(mesh for mesh in live if mesh.kind == "actors")
        ids = [mesh.id for mesh in meshes.values()]
        if self._monitor is None or self._monitor[0] != ids:
            self._monitor = ids, Monitor(list(meshes.values()))
        ranks: dict[int, dict[int, dict[str, str]]] = {each: {} for each in ids}
        for status in self._monitor[1].read().ranks:
            endpoint = status.endpoint.rpartition(".")[2]
            reading = {"state": status.state, "endpoint": endpoint}
            ranks[meshes[status.mesh].id][status.rank] = reading
        return {"meshes": ranks, "tones": {name: each.tone for name, each in states.STATES.items()}}
