"""The back end of the Jupyter debug protocol: Jupyter's own requests, and the way to the debug
adapter for the rest. It runs on the control thread."""

import atexit
import functools
import itertools
import json
import queue
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from viceroy._dap import server
from viceroy._dap.program import Program
from viceroy._debugger.session import server as debug_server
from viceroy._runtime.code import sources
from viceroy.kernel import _cells
from viceroy.kernel._variables import FIRST_REFERENCE, Json, Variables, with_arrays_described

if TYPE_CHECKING:
    from viceroy._native.dap import Adapter

#: Seconds until a request is cancelled. The next, even "continue", cannot be read before then.
PATIENCE = 30.0


class Refusal(Exception):
    pass


class Debugging:
    def __init__(self, shell: Any, send_event: Callable[[str], None]) -> None:
        self._shell = shell
        self._send_event = send_event
        self._responses: queue.SimpleQueue[Json] = queue.SimpleQueue()
        self._numbers = itertools.count(1)
        self._forget_variables()
        for event in ("pre_execute", "post_execute"):
            shell.events.register(event, self._forget_variables)

    def answer(self, request: Json) -> Json:
        """What the response has besides its envelope."""
        try:
            arguments = request.get("arguments") or {}
            if not isinstance(arguments, dict):
                raise Refusal('"arguments" must be an object')
            return {"body": with_arrays_described(self._body(request["command"], arguments))}
        except Refusal as refusal:
            return {"success": False, "message": str(refusal)}
        except Exception as error:
            return {"success": False, "message": f"{type(error).__name__}: {error}"}

    def _body(self, command: str, arguments: Json) -> Json:
        match command, arguments:
            case "dumpCell", _:
                return {"sourcePath": self._dump_cell(_text(arguments, "code"))}
            case "inspectVariables", _:
                return self._view().globals
            case "variables", {"variablesReference": int(number)} if number >= FIRST_REFERENCE:
                return self._view().children(arguments)
            case "richInspectVariables", _:
                return self._render(_text(arguments, "variableName"), arguments.get("frameId"))
            case "modules", _:  # JupyterLab asks before it has attached, too.
                return Program().modules(
                    arguments.get("startModule", 0), arguments.get("moduleCount", 0)
                )
            case "copyToGlobals", _:
                return self._copy_to_globals(arguments)
            case "stackTrace" | "scopes", _:
                return _with_replays_named(self._ask(command, arguments))
        return self._ask(command, arguments)

    def _dump_cell(self, code: str) -> str:
        path = _cells.filename(code)
        if path not in sources.known():
            python = self._shell.input_transformer_manager.transform_cell(code)
            sources.register(path, _cells.aligned(code, python))
        return path

    def _forget_variables(self) -> None:
        """The view keeps its values alive, which `del` must be able to free."""
        self._view = functools.cache(lambda: Variables(self._shell.user_ns))

    def _render(self, name: str, frame: object) -> Json:
        if frame:
            return {
                "metadata": {},
                **self._ask("viceroy/rich", {"expression": name, "frameId": frame}),
            }
        if name not in self._shell.user_ns:
            raise Refusal(f"the notebook has no variable {name!r}")
        data, metadata = self._shell.display_formatter.format(self._shell.user_ns[name])
        return {"data": data, "metadata": metadata}

    def _copy_to_globals(self, arguments: Json) -> Json:
        source, name = _text(arguments, "srcVariableName"), _text(arguments, "dstVariableName")
        if not (source.isidentifier() and name.isidentifier()):
            raise Refusal(f"{source!r} and {name!r} must both be names of variables")
        call = f"__import__('viceroy.kernel._exports').kernel._exports.export({name!r}, {source})"
        self._ask("evaluate", {"expression": call, "frameId": arguments.get("srcFrameId")})
        self._forget_variables()
        return {}

    @functools.cached_property
    def _adapter(self) -> "Adapter":
        adapter = server.adapter(self._hear, one_thread=True)
        atexit.register(adapter.close)
        return adapter

    def _hear(self, text: str) -> None:
        message = json.loads(text)
        if message["type"] == "response":
            self._responses.put(message)
        else:
            self._send_event(text)

    def _tell(self, command: str, arguments: Json) -> int:
        number = next(self._numbers)
        request = {"type": "request", "seq": number, "command": command, "arguments": arguments}
        self._adapter.handle(json.dumps(request))
        return number

    def _ask(self, command: str, arguments: Json) -> Json:
        number = self._tell(command, arguments)
        try:
            while (response := self._responses.get(timeout=PATIENCE))["request_seq"] != number:
                continue
        except queue.Empty:
            self._tell("cancel", {"requestId": number})
            raise Refusal(f"{command} was interrupted after {PATIENCE:g} s") from None
        if not response["success"]:
            raise Refusal(response.get("message", f"{command} failed"))
        return response.get("body") or {}


def _with_replays_named(body: Json) -> Json:
    """A replay runs as the one rank of a mesh of its own, but goes by the rank that it replays."""
    session = debug_server.get()
    for mesh, title in list(session.titles.items()):
        for each in body.get("stackFrames", []) + body.get("scopes", []):
            each["name"] = each["name"].replace(
                f"{session.name(mesh)} rank 0", f"{title}, replayed"
            )
    return body


def _text(arguments: Json, name: str) -> str:
    if not isinstance(text := arguments.get(name), str):
        raise Refusal(f'"{name}" must be a string')
    return text
