"""Records an actor's collectives: a digest of what it gave, and what it got.

What runs for each usual one is in python/bindings/collective_writer.cpp.
"""

import functools
import pickle
import sys
from collections import deque
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

from viceroy import _device, _torch
from viceroy._collectives import Collective, Group
from viceroy._features import FSDP
from viceroy._native import trace as native
from viceroy._native.collective_writer import CollectiveWriter
from viceroy._replay.adapters import data_parallel
from viceroy._replay.format import digest, records, values, wanted
from viceroy._replay.format.tensors import Bytes
from viceroy._replay.inputs.journal import Journal, current
from viceroy._replay.record import on_gpu
from viceroy._replay.record.deferred import Computed
from viceroy._replay.state import failure, own_code
from viceroy._replay.state.gradients import GradientWatch

if TYPE_CHECKING:
    from viceroy._replay.record.recorder import Recorder


@dataclass(slots=True)
class Gather:
    """What is the same each time that FSDP gathers the same parameters."""

    parts: int
    own: int  # This rank's part.
    key: str  # Of that part,
    value: Computed  # and how a peer's trace gets it.
    listing: bytes  # The other parts.
    ending: bytes  # The pickle in its RESULT.


class Results:
    def __init__(self, recorder: "Recorder", log: native.Log, budget: int) -> None:
        self._recorder, self._log, self._budget = recorder, log, budget
        self._small = min(budget // 1024, 16 << 10)
        #: The numbers of those that have no result yet.
        self.unfinished: set[int] = set()
        self.gradients = GradientWatch()
        self._reductions = deque[tuple[str, int, str, float]](maxlen=4)
        #: The first to which it gave a value that is not finite, and in which step.
        self.non_finite: dict[str, Any] | None = None

    @functools.cached_property
    def writer(self) -> CollectiveWriter:
        """It needs torch."""
        return CollectiveWriter(
            self._log,
            budget=self._budget,
            small=self._small,  # Bytes of a result that is always copied.
            largest_weights=self._recorder.largest_weights,
            current=current,
            note=Journal,
            partial=functools.partial,
            backward_id=_torch.autograd.backward_id,
            caller_of=data_parallel.caller_of,
            digest=digest.of_tensor,
            ending=_ending_of_copy,
            gradients=self.gradients,
            reductions=self._reductions,
            unfinished=self.unfinished,
        )

    def reductions(self) -> list[dict[str, Any]]:
        """This rank's part in the latest reductions of a few numbers."""
        names = ("group", "sequence", "reduction", "sum")
        return [dict(zip(names, each, strict=True)) for each in list(self._reductions)]

    def stepped(self) -> int:
        """Returns the bytes of weights and gradients that a history has copied in the step."""
        if (writer := vars(self).get("writer")) is None:
            return 0
        moved, writer.moved = writer.moved, 0
        return int(moved)

    def issued_on_gpu(self, recorder: "Recorder", collective: Collective) -> None:
        """The digests come later, and so the line that issued it is noted now."""
        from viceroy._replay.inputs import training

        number, most = self.writer.begin(recorder, collective)
        line = own_code.innermost_own_line(sys._getframe())
        sequence, in_backward = collective.sequence, training.in_backward()
        step = recorder.progress.step

        def follow(given: list[digest.Digest]) -> None:
            if not self.writer.follow(collective, sequence, given, in_backward):
                self._note_non_finite(collective, sequence, step, line)

        most, inputs = min(most, on_gpu.MOST_OF_AN_INPUT), training.checked_inputs(collective)
        with recorder.late.batch() as batch:
            given = on_gpu.contribution(batch, inputs, most, follow)
            self.writer.write(recorder, collective, number, given, most)

    def _note_non_finite(
        self, collective: Collective, sequence: int, step: int, line: own_code.Line | None
    ) -> None:
        if not self.non_finite:
            place = {"group": collective.group.name, "sequence": sequence}
            self.non_finite = place | {"step": step}
            source = failure.place_in(*line) if line else None
            self._recorder.note(non_finite=place | {"place": source})

    # For the writer

    def gave_non_finite(self, collective: Collective, sequence: int) -> None:
        line = own_code.innermost_own_line(sys._getframe())
        self._note_non_finite(collective, sequence, self._recorder.progress.step, line)

    def make_room(self, size: int) -> None:
        """Before a large result is read, or copied off a GPU."""
        self._recorder.defers_weights(self.writer.moved)
        if self._recorder.deferred is None and size > self._budget:
            raise native.OverLimit("budget")

    def gather(self, frame: FrameType, group: Group, size: int) -> Gather | bool:
        if not FSDP.is_on:
            return False
        shards = data_parallel.shards_of(frame)
        if (found := shards.gathers.get((group, size))) is None:
            found = shards.gathers[group, size] = _plan(shards, group, size)
        return found

    def take(self, number: int, purpose: Gather | bool, collective: Collective, error: Any) -> None:
        """`purpose` is otherwise whether it reduces gradients."""
        recorder = self._recorder
        if error and _device.is_assert(str(error)):  # The device never got this far.
            return
        outputs = [] if error or not recorder.on else collective.outputs
        if error:
            ending = values.dumps((collective.peer, error))[0]
        elif outputs and (ending := self._defer(number, collective, purpose)):
            outputs = []
        else:
            ending = _ending_of_copy(collective.peer)
        if collective.on_device and not error:
            with recorder.late.batch() as batch:
                fields, ended = on_gpu.result(recorder.late, batch, collective, ending, outputs)
                recorder.append(records.RESULT, b"%d" % number, *fields)
            collective.notes[Journal] = functools.partial(recorder.guard, ended)
        else:
            recorder.append(records.RESULT, b"%d" % number, ending, *map(Bytes, outputs))

    def _defer(self, number: int, collective: Collective, purpose: Gather | bool) -> bytes:
        """The pickle of a RESULT that names attachments, or nothing if the outputs are copied."""
        deferred, outputs = self._recorder.deferred, collective.outputs
        size = sum([tensor.nbytes for tensor in outputs])
        if deferred is None or size <= self._small or (not purpose and deferred.affords(size)):
            return b""
        if isinstance(purpose, Gather):  # A GPU's parts have no samples.
            deferred.want(purpose.listing, wanted.no_samples(purpose.parts - 1))
            ending = purpose.ending
        else:  # A step that fails before it uses its gradients replays without them.
            keys = [
                [deferred.tensor(tensor, not purpose, f"result {number}.{index}")]
                for index, tensor in enumerate(outputs)
            ]
            ending = pickle.dumps((collective.peer, None, keys), 5)
        self._recorder.tell_wanted()
        return ending


@functools.cache
def _ending_of_copy(peer: int | None) -> bytes:
    return pickle.dumps((peer, None), 5)


def _plan(shards: data_parallel.Shards, group: Group, size: int) -> Gather:
    parts, own = len(group.ranks), group.ranks.index(group.rank)
    keys = [f"shard {index} of {shards.name}" for index in range(parts)]
    others = [None if index == own else key for index, key in enumerate(keys)]
    return Gather(
        parts,
        own,
        keys[own],
        Computed(shards.contribution, shards.parameters),
        b"".join(wanted.line(key, size // parts, True) for key in others if key),
        pickle.dumps((None, None, [others]), 5),
    )
