"""Answers the dashboard's requests, whichever way they come. Any thread may ask."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from viceroy._commands import replay
from viceroy._debugger.session import connect, stopped
from viceroy._replay.format import manifest
from viceroy._replay.format.tape import Tape
from viceroy._replay.record import saving
from viceroy._secrets import Secrets
from viceroy._views import Report
from viceroy.stacks import profile
from viceroy.ui import _debugging, _stdio
from viceroy.ui._jobs import Job, LiveJob
from viceroy.ui._sources import Json, excerpts

_SECONDS_TO_PAUSE = 10.0
_SECONDS_TO_SAMPLE = 3.0
_SECONDS_TO_REPLAY = 300.0


class Backend:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._hiding = threading.Lock()
        self._reading = threading.Lock()
        self._latest: Json | None = None
        self._replays: dict[str, _stdio.Child] = {}  # By their traces.
        self._handlers: dict[str, Callable[..., Any]] = {
            "snapshot": self.snapshot,
            "rank": self._rank,
            "profile": self._profile,
            "pause": self._pause,
            "stops": self._on_live_job(_debugging.stops),
            "stepping": self._on_live_job(_debugging.stepping),
            "frames": self._on_live_job(_debugging.frames),
            "variables": self._on_live_job(_debugging.variables),
            "evaluate": self._on_live_job(_debugging.evaluate),
            "move": self._on_live_job(_debugging.move),
            "save_trace": self._save_trace,
            "trace": self._describe_trace,
            "replay": self._run_trace,
            "open_replay": self._open_replay,
            "in_replay": self._ask_replay,
            "close_replay": self._close_replay,
        }

    def answer(self, request: Any) -> Json:
        """`request` is {"method", "arguments"}. Gives {"value"} or {"error"}, with no secrets."""
        return self.hide(_stdio.dispatch(self._handlers, request))

    def hide(self, answer: Json) -> Json:
        with self._hiding:
            return _hide_secrets(answer, self.job.secrets)

    def snapshot(self) -> Json:
        """Those who ask while the job is being read share that reading."""
        before = self._latest
        with self._reading:
            if self._latest is None or self._latest is before:
                found = self._read()
                self._latest = found | {"stops": _debugging.for_page(found["stops"])}
            return self._latest

    def _read(self) -> Json:
        try:
            return self.job.snapshot()
        except ConnectionError:
            if not isinstance(self.job, LiveJob) or not (past := self.job.as_past_run()):
                raise ConnectionError("the job has ended, and is not in the history") from None
            self.job = past
            return past.snapshot()

    def _live(self) -> LiveJob:
        if not isinstance(self.job, LiveJob):
            raise ValueError("that needs a running job, and this one has ended")
        return self.job

    def _on_live_job(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def checked(**arguments: Any) -> Any:
            self._live()
            return function(**arguments)

        return checked

    def _rank(self, mesh: str, rank: int) -> Json:
        return self.job.rank(self.job.select(mesh, [rank]))

    def _profile(self) -> Json:
        job = self._live()
        found = profile(list(job.meshes.values()), _SECONDS_TO_SAMPLE)
        stacks = found.to_json()["stacks"]
        frames = [frame for each in stacks for frame in each["frames"]]
        remarks = found._findings() + found.notes
        return {"stacks": stacks, "remarks": remarks, "sources": job.excerpts(frames)}

    def _pause(self, mesh: str, ranks: list[int]) -> list[Json]:
        target = self._live().select(mesh, ranks)
        connect.undo_on_leaving()
        if not stopped.pause(target, timeout=_SECONDS_TO_PAUSE):
            raise ValueError(f"{target} has no living actor to pause")
        return _debugging.stops()

    # Traces

    def _save_trace(self, mesh: str, rank: int) -> str:
        job = self._live()
        path = saving.save_trace(job.select(mesh, [rank]))
        job.traces = list(dict.fromkeys([*job.traces, path]))
        return path

    def _listed(self, path: str) -> str:
        if path not in self.job.traces:
            raise LookupError(f"{path} is no trace of this job")
        return path

    def _describe_trace(self, path: str) -> Json:
        info = manifest.info(self._listed(path))
        return {"title": manifest.title(info.manifest), "text": str(info)}

    def _run_trace(self, path: str, fix: bool = False) -> Any:
        options = replay.Options(self._listed(path), fix=fix, timeout=_SECONDS_TO_REPLAY)
        result = replay.perform(options)
        assert isinstance(result, Report)
        found = result.to_json()
        frames = [
            each | {"place": f"{each['label']}:{each['line']}", "source": each["code"]}
            for each in found["frames"]
        ]
        # With an edit, the lines are those of the files as they are now.
        held = {each.filename: (each.label, each.text) for each in Tape(path).sources if not fix}
        return found | {"text": str(result), "sources": excerpts(frames, held, time.time())}

    def _open_replay(self, path: str) -> Any:
        self._close_replay(self._listed(path))
        self._replays[path] = _stdio.Child("viceroy.ui._replaying", path)
        return self._ask_replay(path, "start", {})

    def _ask_replay(self, path: str, method: str, arguments: Json) -> Any:
        if (child := self._replays.get(path)) is None:
            raise LookupError("the replay has been closed")
        return child.ask(method, arguments)

    def _close_replay(self, path: str) -> None:
        if child := self._replays.pop(path, None):
            child.close()

    def close(self) -> None:
        for path in list(self._replays):
            self._close_replay(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _hide_secrets(answer: Json, secrets: Secrets) -> Json:
    """`secrets` also learns those that the answer shows to be such."""
    value = answer.get("value")
    if isinstance(value, dict):  # Lines are joined, since a private key has several.
        for source in value.get("sources", {}).values():
            secrets.learn_text("\n".join(source["lines"].values()))
        secrets.learn_text("\n".join(line["text"] for line in value.get("logs") or ()), False)
    if isinstance(value, list):
        secrets.learn_object([{each["name"]: each["value"]} for each in value if "name" in each])
    secrets.learn_object(answer)
    hidden: Json = secrets.scrub_object(answer) if secrets.found else answer
    return hidden
