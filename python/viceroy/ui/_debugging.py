"""The dashboard's requests about stopped ranks. They serve a live job and a replay alike."""

import time

from viceroy._debugger.session import client, stopped
from viceroy._debugger.session.server import Address
from viceroy._reports.frames import Sources
from viceroy._reports.meshes import cell_sources
from viceroy.ui import _sources
from viceroy.ui._sources import Json

_SECONDS_TO_ANSWER = 30.0
#: A step that takes longer goes on, and the page sees its end later.
_SECONDS_TO_STEP = 2.0
_MOTIONS = ("continue", "step", "next", "finish")


def stops() -> list[Json]:
    return for_page(stopped.paused().to_json())


def stepping() -> list[Json]:
    """Threads whose step has not ended, as when it is over a collective that lacks a peer."""
    held = {stop.address for stop in stopped.paused().stops}
    found = [each for each in map(tuple, client.session("moving")) if each not in held]
    return for_page(
        [
            {"mesh": mesh, "mesh_name": client.call("name", mesh), "rank": rank, "thread": thread}
            for mesh, rank, thread in found
        ]
    )


def for_page(found: list[Json]) -> list[Json]:
    """A mesh's id has more digits than a number of JavaScript's."""
    return [stop | {"id": f"{stop['mesh']}/{stop['rank']}/{stop['thread']}"} for stop in found]


def _addresses(ids: list[str], or_stepping: bool = False) -> list[Address]:
    known = (stepping() if or_stepping else []) + stops()
    now = {stop["id"]: (stop["mesh"], stop["rank"], stop["thread"]) for stop in known}
    if not (found := [now[each] for each in ids if each in now]):
        raise LookupError("that rank is no longer stopped")
    return found


def _ask(stop: str, question: Json) -> Json:
    (answer,) = client.ask(_addresses([stop]), question, _SECONDS_TO_ANSWER).values()
    if "error" in answer:
        raise RuntimeError(answer["error"])
    return answer


def frames(stop: str, cells: _sources.Cells | None = None) -> Json:
    """Innermost first, with the source around them. `cells` has more text, by file name."""
    cells = {**cell_sources(), **(cells or {})}
    address = _addresses([stop])[0]
    started = _started(address)
    known = Sources(cells, started)
    found = [
        known.frame(frame["function"], frame["file"], frame["line"], False).to_json()
        for frame in _ask(stop, {"op": "frames"})["frames"]
    ]
    return {"frames": found, "sources": _sources.excerpts(found, cells, started)}


def _started(address: Address) -> float:
    spawned: float = client.call("mesh", address[0]).spawned
    return spawned or time.time()


def variables(stop: str, frame: int, handle: int = 0) -> list[Json]:
    """The frame's local variables, or the parts of the variable with that `handle`."""
    handle = handle or _ask(stop, {"op": "scopes", "frame": frame})["scopes"][0]["handle"]
    found: list[Json] = _ask(stop, {"op": "variables", "handle": handle})["variables"]
    return found


def evaluate(stops: list[str], text: str, frame: int | None = None) -> list[Json]:
    """Runs `text` on each, and folds equal answers."""
    question = {"op": "evaluate", "text": text, "frame": frame, "elements": True}
    folded: dict[tuple[str, bool], list[int]] = {}
    for address, answer in client.ask(_addresses(stops), question, _SECONDS_TO_ANSWER).items():
        output, value = answer.get("output", ""), answer.get("error", answer.get("value", ""))
        shown = output if output and value == "None" else output + value
        folded.setdefault((shown, "error" in answer), []).append(address[1])
    return [
        {"ranks": sorted(ranks), "text": shown, "failed": failed}
        for (shown, failed), ranks in folded.items()
    ]


def move(stops: list[str], how: str) -> None:
    if how not in _MOTIONS:
        raise ValueError(f"a rank can {', '.join(_MOTIONS)}, but not {how!r}")
    addresses = _addresses(stops, or_stepping=how == "continue")
    client.resume(addresses, how)
    client.settle(addresses, _SECONDS_TO_STEP)
