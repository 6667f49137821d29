"""Finding stopped actors, looking at them and moving them."""

import base64
import dataclasses
import pickle
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from viceroy._debugger import ranks as rank_text
from viceroy._debugger.rank.engine import Json
from viceroy._debugger.rank.local_actors import CONTROLLER, POST_MORTEM
from viceroy._debugger.session import breakpoints, client, results
from viceroy._debugger.session.results import (
    ByRank,
    Comparison,
    EvaluationError,
    Frame,
    Group,
    Stop,
    Summary,
)
from viceroy._debugger.session.server import Address
from viceroy._runtime.core import targets
from viceroy._views import Report, render

_STEP_TIMEOUT = 60.0
_COMPARED_BYTES = 64 << 10
#: What one `eval` brings back, over all its ranks.
_EVALUATED_BYTES = 64 << 20


class Stopped(Report):
    """Actors that are stopped. What is asked of it goes to all of them at once.

    Each `timeout` is in seconds. Ctrl-C or a timeout also breaks off an evaluation on the ranks.
    `frame` counts outwards from the innermost; the default is the one that `where` reports.
    """

    def __init__(self, stops: Iterable[Stop]) -> None:
        #: As of the last step.
        self.stops = list(stops)

    @property
    def ranks(self) -> list[int]:
        return sorted({stop.rank for stop in self.stops})

    def __len__(self) -> int:
        return len(self.stops)

    def select(self, ranks: int | str | Iterable[int]) -> "Stopped":
        """Some of them: 3, [0, 2] or "hosts=1,gpus=0:4"."""
        if isinstance(ranks, str):
            meshes = {stop.mesh: client.call("mesh", stop.mesh) for stop in self.stops[::-1]}
            chosen = {key: set(rank_text.select(mesh, ranks).ranks) for key, mesh in meshes.items()}
        else:
            wanted = {ranks} if isinstance(ranks, int) else set(ranks)
            chosen = {stop.mesh: wanted for stop in self.stops}
        stops = [stop for stop in self.stops if stop.rank in chosen[stop.mesh]]
        if not stops:
            held = results.describe(self.stops) or "none"
            raise ValueError(f"rank {ranks} is not among the stopped ones, which are {held}")
        return Stopped(stops)

    def where(self) -> ByRank:
        """The Frame that each is stopped in. Inside a library, that is the caller's own line."""
        stops = self._still_stopped()
        found = [Frame(stop.file, stop.line, stop.function) for stop in stops]
        return ByRank(stops, found, [stop.place for stop in stops])

    def stack(self) -> ByRank:
        """Every Frame of each, outermost first."""

        def read(answer: Json) -> tuple[list[Frame], str]:
            stack = answer["frames"][::-1]
            text = "\n".join(str(Frame(f["label"], f["line"], f["function"])) for f in stack)
            return [Frame(f["file"], f["line"], f["function"]) for f in stack], text

        return self._ask({"op": "frames"}, None, read)

    def locals(self, *, frame: int | None = None, timeout: float | None = None) -> ByRank:
        """A line of text for each local variable."""

        def read(answer: Json) -> tuple[dict[str, str], str]:
            found = answer["locals"]
            return found, "\n".join(f"{name} = {text}" for name, text in found.items())

        return self._ask({"op": "locals", "frame": frame}, timeout, read)

    def eval(
        self, expression: str, *, frame: int | None = None, timeout: float | None = None
    ) -> ByRank:
        """The value on each rank. One that does not pickle, or is past its share of 64 MiB, stays
        there and comes as a Summary. Raises EvaluationError if any rank does."""
        limit = _EVALUATED_BYTES // max(len(self), 1)
        question = {"op": "value", "text": expression, "frame": frame, "limit": limit}
        return self._ask(question, timeout, lambda answer: (_unpack(answer), answer["text"]))

    def exec(self, code: str, *, frame: int | None = None, timeout: float | None = None) -> None:
        """Runs statements. What they assign changes the frame's local variables."""
        self._ask({"op": "execute", "text": code, "frame": frame}, timeout, lambda _: (None, ""))

    def compare(
        self, expression: str, *, frame: int | None = None, timeout: float | None = None
    ) -> Comparison:
        """Groups the ranks by value, the odd ones first. Tensors are compared by a hash of their
        elements, which is made on the rank."""
        question = {"op": "compare", "text": expression, "frame": frame, "limit": _COMPARED_BYTES}
        answers = self._answers(question, timeout)
        groups = []
        keys = [answer.get("key") or answer["error"] for answer in answers]
        for stops, one in results.fold(self.stops, keys):
            answer, raised = answers[one], "error" in answers[one]
            value, text = (None, answer["error"]) if raised else (_unpack(answer), answer["text"])
            ranks = sorted({stop.rank for stop in stops})
            groups.append(Group(ranks, value, text, results.describe(stops, False), raised))
        groups.sort(key=lambda group: (len(group.ranks), not group.is_suspect))
        return Comparison(expression, groups)

    def step(self, *, libraries: bool = False, timeout: float | None = _STEP_TIMEOUT) -> "Stopped":
        """Runs to the next line, into a call too. Installed code is passed over unless `libraries`
        is true. An actor that comes to the end of its endpoint runs on, and leaves this group."""
        return self._move("step", timeout, libraries)

    def next(self, *, timeout: float | None = _STEP_TIMEOUT) -> "Stopped":
        """Runs to the next line, over calls and awaits."""
        return self._move("next", timeout)

    def finish(self, *, timeout: float | None = _STEP_TIMEOUT) -> "Stopped":
        """Runs until the function has returned, and stops in its caller."""
        return self._move("finish", timeout)

    def resume(self) -> None:
        client.resume(self._addresses)

    def pdb(self, rank: int | str | Iterable[int] | None = None) -> None:
        """A pdb prompt. With several ranks, each command goes to all, and equal answers fold."""
        from viceroy._debugger.session.prompt import Prompt

        Prompt((self if rank is None else self.select(rank))._still_stopped()).run()

    @property
    def _addresses(self) -> list[Address]:
        return [stop.address for stop in self.stops]

    def _still_stopped(self) -> list[Stop]:
        now = stops_at(self._addresses)
        self._raise_if_ended(now)
        if self.stops and not now:
            raise RuntimeError(f"{results.describe(self.stops)}: no longer stopped")
        return now

    def _raise_if_ended(self, now: Sequence[Stop]) -> None:
        there = {stop.address for stop in now}
        missing = [stop for stop in self.stops if stop.address not in there]
        ended = client.call("ended", [stop.address[:2] for stop in missing]) if missing else {}
        if gone := [stop for stop in missing if stop.address[:2] in ended]:
            self.stops = list(now)
            raise RuntimeError(f"{results.describe(gone)} ended: {ended[gone[0].address[:2]]}")

    def _answers(self, question: Json, timeout: float | None) -> list[Json]:
        if not isinstance(question.get("text", ""), str):
            raise TypeError("give Python source as text, such as 'self.steps'")
        answers = list(client.ask(self._addresses, question, timeout).values())
        print_folded(self.stops, [answer.get("output", "") for answer in answers])
        return answers

    def _ask(
        self, question: Json, timeout: float | None, read: Callable[[Json], tuple[Any, str]]
    ) -> ByRank:
        def gather(rows: list[tuple[Stop, Any, str]]) -> ByRank:
            return ByRank(
                [row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows]
            )

        pairs = list(zip(self.stops, self._answers(question, timeout), strict=True))
        found = gather([(stop, *read(answer)) for stop, answer in pairs if "error" not in answer])
        errors = [(stop, each["error"], each["error"]) for stop, each in pairs if "error" in each]
        if errors:
            raise EvaluationError(gather(errors), found)
        return found

    def _move(self, how: str, timeout: float | None, libraries: bool = False) -> "Stopped":
        addresses = [stop.address for stop in self._still_stopped()]
        client.resume(addresses, how, libraries=libraries)
        settled = client.settle(addresses, timeout)
        now = stops_at(addresses)
        if not settled:
            there = {stop.address for stop in now}
            late = results.describe([stop for stop in self.stops if stop.address not in there])
            raise TimeoutError(
                f"{late} did not finish the step in {timeout} s, and will stop on doing so. "
                "A collective needs its other ranks to be stepped or resumed too."
            )
        self._raise_if_ended(now)
        self.stops = now
        return self

    def _groups(self) -> list[list[Stop]]:
        keys = [f"{stop.mesh} {stop.place} {stop.cause}" for stop in self.stops]
        return [stops for stops, _ in results.fold(self.stops, keys)]

    def __str__(self) -> str:
        rows = [(results.describe(g), f"{g[0].place} ({g[0].cause})") for g in self._groups()]
        return results.table(rows) or "No rank is stopped."

    def to_json(self) -> list[Json]:
        return [dataclasses.asdict(stop) for stop in self.stops]

    def _repr_html_(self) -> str:
        import linecache

        def excerpt(stop: Stop) -> list[tuple[int, str]]:
            numbers = range(max(stop.line - 2, 1), stop.line + 3)
            lines = [(number, linecache.getline(stop.file, number)) for number in numbers]
            return [(number, text.rstrip()[:200]) for number, text in lines if text]

        groups = [(results.describe(each), each[0], excerpt(each[0])) for each in self._groups()]
        return render("debug_stopped.html", groups=groups)


def _unpack(answer: Json) -> Any:
    try:
        return pickle.loads(base64.b64decode(answer["pickle"]))
    except Exception:  # There is no pickle, or its class is only on the rank.
        return Summary(answer["text"])


def print_folded(stops: Sequence[Stop], texts: Sequence[str]) -> None:
    for group, one in results.fold(stops, texts):
        if texts[one]:
            heading = f"[{results.describe(group, False)}]" if len(stops) > 1 else ""
            text = texts[one].removesuffix("\n")
            print(heading + ("\n" if "\n" in text else " ") * bool(heading) + text, flush=True)


def all_stops() -> list[Stop]:
    return [Stop(**stop) for stop in client.call("stops")]


def stops_at(addresses: Iterable[Address]) -> list[Stop]:
    wanted = set(addresses)
    return [stop for stop in all_stops() if stop.address in wanted]


def actors_of(target: Any) -> list[tuple[int, int]]:
    """The mesh and rank of each actor in a target, or in a list of them."""
    if isinstance(target, str):
        target = rank_text.parse_target(target)
    parts = target if isinstance(target, list) else [target]
    actors = []
    for mesh in (mesh for part in parts for mesh in targets.resolve(part)):
        if mesh.kind == "actors":
            actors += [(mesh.id, rank) for rank in mesh.ranks]
            continue
        procs = set(mesh.ranks)
        for each in targets.actor_meshes():
            if each.proc_mesh_id == mesh.id:
                actors += [(each.id, rank) for rank in each.ranks if each.proc_rank(rank) in procs]
    return actors


def paused(target: Any = None) -> Stopped:
    """The actors that are stopped now."""
    among = None if target is None else set(actors_of(target))
    return Stopped(
        stop
        for stop in all_stops()
        if stop.mesh != CONTROLLER and stop.thread != POST_MORTEM
        if among is None or stop.address[:2] in among
    )


def wait(count: int = 1, timeout: float | None = None, *, target: Any = None) -> Stopped:
    """Waits until at least `count` actors are stopped, and returns all that are."""
    if not isinstance(count, int) or count < 1:
        raise TypeError("count is a number from 1; give a mesh as wait(target=mesh)")
    among = [] if target is None else actors_of(target)
    if target is not None and not among:
        raise ValueError("that target has no actor")
    last_look = time.monotonic()

    def have_stopped(seconds: float) -> bool:
        nonlocal last_look
        if client.session("wait_for_stops", among, count, seconds):
            return True
        if among and time.monotonic() - last_look > 1:
            last_look = time.monotonic()
            ended = client.call("ended", among)
            if ended and len(among) - len(ended) < count:
                (_, rank), why = min(ended.items())
                raise RuntimeError(f"too few actors are left to stop: rank {rank} ended: {why}")
        return False

    if not client.wait(have_stopped, timeout):
        raise TimeoutError(
            f"{len(paused(target))} of {count} actors stopped in {timeout} s\n"
            f"{breakpoints.list_breakpoints()}"
        )
    return paused(target)


def pause(target: Any = None, *, timeout: float | None = 30.0) -> Stopped:
    """Stops actors where they are. One that is inside native code or idle says so, can be looked
    at, and stops for good when it next runs Python."""
    addresses = [(mesh, rank, 0) for mesh, rank in actors_of(target)]
    for mesh, ranks in client.by_mesh(addresses).items():
        client.session("pause", mesh, ranks)
    if not client.settle(addresses, timeout):
        late = set(client.session("moving")).intersection(addresses)
        raise TimeoutError(
            f"ranks {sorted(rank for _, rank, _ in late)} did not answer in {timeout} s, and will "
            "stop when they do. Native code may be holding the GIL: viceroy.debug.stacks() shows "
            "their frames all the same, and viceroy.debug.resume() cancels the pause."
        )
    return Stopped(stops_at(addresses))


def resume(target: Any = None) -> None:
    """Lets every stopped actor of `target` run on, and calls off their steps and pauses."""
    among = None if target is None else set(actors_of(target))
    addresses = [stop.address for stop in all_stops()] + client.session("moving")
    client.resume(
        [
            each
            for each in addresses
            if each[0] != CONTROLLER and (among is None or each[:2] in among)
        ]
    )


def remote_origin(error: BaseException | None) -> tuple[int, list[int]] | None:
    """The mesh and ranks on which `error`, or the one that caused it, was raised."""
    for _ in range(100):
        if error is None or "_frames_at" in vars(error):
            break
        error = error.__cause__
    return getattr(error, "_frames_at", None)


def post_mortem(error: BaseException | None = None) -> Stopped:
    """The frames of a remote error, by default the last one shown, on the ranks where it began.
    The actors keep running, and each keeps the frames of its latest failure only."""
    origin = remote_origin(error or getattr(sys, "last_value", None))
    if origin is None:
        raise ValueError("that is not an error from an actor's endpoint")
    return post_mortem_of(*origin)


def post_mortem_of(mesh: int, ranks: list[int]) -> Stopped:
    addresses = [(mesh, rank, POST_MORTEM) for rank in ranks]
    dead = client.call("open_post_mortem", mesh, ranks)
    client.settle(addresses, 30)
    if stops := stops_at(addresses):
        return Stopped(stops)
    why = "its process has ended, or it ran out of memory"
    if dead:
        why = f"rank {min(dead)} has ended: {dead[min(dead)]}"
    raise RuntimeError(
        f"the error's frames are gone: {why}. If the error has a trace, "
        "%replay --pdb reaches them again."
    )
