"""Writes a proc's ledger of collectives. It starts with the first group, and needs torch.

What runs for each collective is in python/bindings/ledger_writer.cpp.
"""

import gc
import math
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.optim import optimizer

from viceroy import _patches
from viceroy._collectives import Collective, Group, Rendezvous, Subscriber
from viceroy._native import ledger as native
from viceroy._native.ledger_writer import Writer
from viceroy._torch import never_compiled
from viceroy.diagnosis import _gpu
from viceroy.diagnosis._ledger_files import LedgerFiles, runs_of
from viceroy.diagnosis._monitor import Monitor, summarize
from viceroy.diagnosis._sites import Sites, counters_in, name_of_this_thread

_RINGS = ("collectives", "samples", "groups", "other_groups", "errors", "lines", "alarms")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Input(NamedTuple):
    """What an alarm needs to know of a reduction's input, after its tensors are gone."""

    source: tuple[int, str]  # Its site and its signature.
    is_scalar: bool
    step: int
    counters: str


class Ledger(Subscriber):
    # For the writer.
    name_of_this_thread = staticmethod(name_of_this_thread)

    def __init__(self, files: LedgerFiles, before_timeout: Callable[[str, float], None]) -> None:
        self.stepping = False
        self.files_of_others: dict[str, None] = {}  # What they catch is not noted.
        self._files = files
        self._before_timeout = before_timeout
        self._sites = Sites(files)
        self._rings: dict[str, native.Ring] = {}
        self._world: dict[str, Any] = {}
        self._groups: dict[Rendezvous | Group, tuple[int, native.Ring, int]] = {}
        self._monitor: Monitor | None = None
        self._scales_loss = False
        self._alarm: tuple[int, tuple[int, str]] | None = None  # Its id, and whose input set it.
        self._counters = (0, "")  # A step, and the user's name for it.
        self._devices: _gpu.DeviceWatch | None = None
        self._writer = Writer(self, self._sites, self._groups)
        for event in ("issued", "enqueued", "awaited", "finished"):
            setattr(self, event, getattr(self._writer, event))
        self._on_collection = self._writer.on_collection

    @property
    def steps(self) -> int:
        """Of any optimizer."""
        return self._writer.steps

    @property
    def failures(self) -> int:
        """Of communication, which is seldom this rank's own doing."""
        return self._writer.failures

    def _start(self) -> bool:
        if self._rings:
            return True
        rings = {name: ring for name in _RINGS if (ring := self._files.ring(name))}
        if len(rings) < len(_RINGS):
            return False
        self._rings = rings
        self._writer.start(rings["collectives"])
        optimizer.register_optimizer_step_pre_hook(self._on_step_begun)
        optimizer.register_optimizer_step_post_hook(self._on_step_done)
        gc.callbacks.append(self._on_collection)
        if not _patches.LOSS_SCALING.apply(scale=self._noticing_scaler):
            self._scales_loss = True  # It may, and then an overflow is no fault.
        self._monitor = Monitor(self._files, self._sites, rings["errors"], rings["lines"])
        self._monitor.start(self._writer.on_caught)
        return True

    @property
    def started(self) -> bool:
        return bool(self._rings)

    def leave(self) -> None:
        """At exit, and in a forked child such as a DataLoader's worker, which shares the files."""
        self._rings = {}
        self._writer.start(None)
        gc.callbacks[:] = [each for each in gc.callbacks if each is not self._on_collection]
        if self._monitor:
            self._monitor.stop()

    def forming(self, what: Rendezvous | Group) -> None:
        # A second world beside the first, as some libraries make to send weights, is left out.
        if (what.address is not None and torch.distributed.is_initialized()) or not self._start():
            return
        ranks = what.ranks if isinstance(what, Group) else tuple(range(what.size))
        if what.address is not None:  # A new world: nothing before it counts any more.
            self._world = {"address": what.address, "world_size": len(ranks)}
            self._groups.clear()
            self._set_alarm(None)
            for ring in self._rings.values():
                ring.clear()
        name = what.name if isinstance(what, Group) and what.address is None else "world"
        order = {} if list(ranks) == sorted(ranks) else {"order": ranks}
        subject = self._files.define(
            {"name": name, "ranks": runs_of(ranks), "timeout": what.timeout, **self._world, **order}
        )
        ring = self._rings["groups" if what.rank in ranks else "other_groups"]
        function = "new_group" if what.address is None else "init_process_group"
        site, stack = self._writer.here()
        entry = ring.add(
            function,
            native.WAITING,
            site,
            subject=subject,
            peer=what.rank,
            stack=stack,
            thread_name=name_of_this_thread(),
        )
        self._groups[what] = (subject, ring, entry)

    def formed(self, what: Rendezvous | Group, error: BaseException | None) -> None:
        if what in self._groups:
            _, ring, entry = self._groups[what]
            ring.set_state(entry, native.FAILED if error else native.FINISHED)
            self._writer.failures += isinstance(error, RuntimeError)

    def adopt(self, group: Group) -> None:
        """At the first collective of a group whose making was not seen."""
        if self._world and group.name and group.address is None:
            self.forming(group)
            self.formed(group, None)

    def issued_on_host(self, collective: Collective, source: tuple[int, str], worst: int) -> None:
        """For a reduction whose input is not finite, and for each while an alarm is on."""
        value = math.nan if worst == native.NAN else math.inf if worst == native.INFINITE else 0
        if value or (self._alarm and self._alarm[1] == source):
            counters = "" if self._alarm else counters_in(sys._getframe())
            self._judge(collective, self._input(collective, source, counters), value)

    def issued_on_device(self, collective: Collective, source: tuple[int, str]) -> None:
        if self._devices is None:  # NVML numbers devices in its own way.
            uuid = torch.cuda.get_device_properties(collective.group.device).uuid
            self._devices = _gpu.DeviceWatch(f"GPU-{uuid}")
        if collective.reduction and (total := total_on_device(collective.inputs[0])) is not None:
            if self._counters[0] != self.steps or not self.steps:  # Python is ahead by the alarm.
                frame = sys._current_frames().get(self._writer.thread)
                self._counters = (self.steps, counters_in(frame))
            collective.notes[self] = self._input(collective, source, self._counters[1]), total

    def finished_on_device(self, collective: Collective) -> None:
        if self in collective.notes:
            given, total = collective.notes[self]
            self._judge(collective, given, total.item())

    def _input(self, collective: Collective, source: tuple[int, str], counters: str) -> _Input:
        return _Input(source, collective.inputs[0].numel() == 1, self.steps, counters)

    def expiring(self, what: Collective | Rendezvous | Group) -> None:
        name = what.operation if isinstance(what, Collective) else "the making of a group"
        self._before_timeout(name, what.timeout or 0.0)

    def tick(self) -> None:
        if not self._rings:
            return
        if site := self._sites.of_stack(sys._current_frames().get(self._writer.thread), depth=1):
            self._rings["samples"].add("", native.FINISHED, site)
        if self._devices and (fault := self._devices.poll()):
            self._rings["alarms"].add("device", native.WAITING, 0, fault)

    def note_failure(self, error: BaseException) -> None:
        """An exception has ended a message."""
        if self._rings:
            site = self._sites.of_traceback(error.__traceback__)
            summary = _gpu.out_of_memory(error) or summarize(error)
            self._rings["errors"].add("raised", native.FINISHED, site, summary)
            if _gpu.is_device_assert(error):
                self._rings["alarms"].add("device", native.WAITING, site, "a device-side assert")

    def _judge(self, collective: Collective, given: _Input, worst: float) -> None:
        """Raises an alarm at the first input that is not finite, and ends it when that one is."""
        if math.isfinite(worst):
            if self._alarm and self._alarm[1] == given.source:
                self._rings["alarms"].set_state(self._alarm[0], native.FINISHED)
                self._set_alarm(None)
            return
        # Infinity is a fair input of a minimum, and a loss scaler overflows gradients on purpose.
        if math.isinf(worst) and (self._scales_loss or collective.reduction in ("min", "max")):
            return
        if self._alarm or (self._scales_loss and not given.is_scalar):
            return
        entry = self._rings["alarms"].add(
            "NaN" if math.isnan(worst) else "infinity",
            native.WAITING,
            site=given.source[0],
            detail=given.counters,
            subject=self._groups[collective.group][0],
            sequence=collective.sequence,
            step=given.step,
        )
        self._set_alarm((entry, given.source))

    def _set_alarm(self, alarm: tuple[int, tuple[int, str]] | None) -> None:
        self._alarm, self._writer.has_alarm = alarm, alarm is not None

    def _noticing_scaler(self, scale: Any) -> Any:
        def noticing(scaler: Any, outputs: Any) -> Any:
            if scaler.is_enabled():  # Reading the flag would make Dynamo compile again.
                self._scales_loss = True
            return scale(scaler, outputs)

        return noticing

    @never_compiled
    def _on_step_begun(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.stepping = True

    @never_compiled
    def _on_step_done(self, *_: object) -> None:
        if not torch.compiler.is_compiling():  # Or each count would compile the step again.
            self._writer.steps += 1
            self.stepping = False

    @never_compiled
    def caught(self, code: CodeType, error: BaseException) -> None:
        if self._monitor and not self._monitor.note_caught(code, error):
            self.files_of_others[code.co_filename] = None


def total_on_device(tensor: Any) -> Any:
    """Queues the sum of a sample, and its copy to the host. Nothing waits for it: it can be read
    once the collective that is queued after it has finished."""
    if tensor.dtype not in _FLOATS or tensor.layout is not torch.strided:
        return None
    if not tensor.is_contiguous() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    sample = tensor.detach().view(-1)[:: tensor.numel() // native.MOST_SCANNED + 1]
    return sample.sum(dtype=torch.float64).to("cpu", non_blocking=True)
