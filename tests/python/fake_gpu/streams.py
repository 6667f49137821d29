"""Streams, events and graph capture. One thread plays the device, and runs what is ready."""

import contextlib
import ctypes
import os
import sys
import threading
from collections import deque
from time import monotonic

import torch

DEVICES = len(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(","))
_GLOBAL, _THREAD_LOCAL, _RELAXED = range(3)  # CUstreamCaptureMode
_PR_SET_NAME = 15

changed = threading.Condition()
waits = []
captured = []
contexts = set()
sync_debug_mode = 0
_busy = set()
_defaults = {}
_numbers = iter(range(1, sys.maxsize))
_worker = None
_error = None
_capture = None


class _PerThread(threading.local):
    device = 0
    capture_mode = _GLOBAL
    holds = 0

    def __init__(self):
        self.streams = {}


thread = _PerThread()


def index_of(device):
    if isinstance(device, str):
        device = torch.device(device)
    index = device.index if isinstance(device, torch.device) else device
    return thread.device if index is None or index < 0 else index


def touch(index):
    contexts.add(index)
    if _error:
        raise getattr(torch, "AcceleratorError", RuntimeError)(_error)


def fail(message):
    global _error
    with changed:
        _error = _error or message
        changed.notify_all()


class Stream:
    def __init__(self, device=None, priority=0, *, _default=False):
        self.device_index = index_of(device)
        self.device = torch.device("cuda", self.device_index)
        self.cuda_stream = self.stream_id = 0 if _default else next(_numbers)
        self.enqueued = self.done = 0
        self._queue = deque()
        touch(self.device_index)

    def enqueue(self, attempt):
        """The device calls `attempt` until it says that it is done."""
        global _worker
        touch(self.device_index)
        with changed:
            self._queue.append(attempt)
            self.enqueued += 1
            _busy.add(self)
            if _worker is None:
                _worker = in_background(_play_device)
            changed.notify_all()

    def is_idle(self):
        return self.done == self.enqueued

    def query(self):
        check_capture("cudaStreamQuery")
        return self.is_idle()

    def synchronize(self):
        end = self.enqueued
        wait_until(lambda: self.done >= end)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def __enter__(self):
        self._using = using(self)
        self._using.__enter__()
        return self

    def __exit__(self, *_):
        self._using.__exit__(None, None, None)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self._timed, self._stream, self._reached = enable_timing, None, [0.0]
        self._captured = False

    def record(self, stream=None):
        stream = stream or current_stream()
        if self._stream and self._stream.device_index != stream.device_index:
            raise RuntimeError("Event device does not match recording stream's device")
        touch(stream.device_index)
        self._stream, self._captured = stream, is_capturing()
        self._reached = reached = []
        if stream.is_idle():
            reached.append(monotonic())
        else:
            stream.enqueue(lambda: not reached.append(monotonic()))

    def wait(self, stream=None):
        if not (reached := self._reached):
            (stream or current_stream()).enqueue(lambda: bool(reached))

    def is_reached(self):
        return bool(self._reached)

    def query(self):
        if self._stream:
            touch(self._stream.device_index)
            check_capture("cudaEventQuery", self._captured)
        return self.is_reached()

    def synchronize(self):
        if not self.query():
            wait_until(self.is_reached)

    def elapsed_time(self, end):
        if not (self._timed and end._timed):
            raise RuntimeError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end._reached[0] - self._reached[0]) * 1000


def default_stream(device=None):
    index = index_of(device)
    if index not in _defaults:
        _defaults.setdefault(index, Stream(index, _default=True))
    return _defaults[index]


def current_stream(device=None):
    return thread.streams.get(index_of(device)) or default_stream(device)


def set_stream(stream):
    thread.device, thread.streams[stream.device_index] = stream.device_index, stream


@contextlib.contextmanager
def using(stream):
    before = thread.device, dict(thread.streams)
    if stream is not None:
        set_stream(stream)
    try:
        yield
    finally:
        thread.device, thread.streams = before


def synchronize(device=None):
    touch(index := index_of(device))
    with changed:
        ends = [(each, each.enqueued) for each in _busy if each.device_index == index]
    wait_until(lambda: all(stream.done >= end for stream, end in ends))


def caller():
    """The innermost frame outside the stand-in."""
    frame = sys._getframe(1)
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame


def is_torch(frame):
    return frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "torch"


def place_of_caller():
    """The innermost line outside torch and the stand-in."""
    frame = caller()
    while is_torch(frame) or frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "native code"


def wait_until(is_over, counts=True):
    """Blocks the host. It counts even if the device happens to be idle."""
    if counts:
        waits.append(f"{threading.current_thread().name} {place_of_caller()}")
        check_capture("a synchronizing operation", is_capturing())
        if sync_debug_mode == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
    if thread.holds and not is_over():
        with changed:  # Another stream may get there, unless it too waits for the held one.
            if not changed.wait_for(lambda: is_over() or _error, 5):
                raise RuntimeError("this thread waits for a stream that it holds")
    with changed:
        changed.wait_for(lambda: is_over() or _error)
    if _error:
        touch(thread.device)


@contextlib.contextmanager
def hold():
    released = []
    current_stream().enqueue(lambda: bool(released))
    thread.holds += 1
    try:
        yield
    finally:
        thread.holds -= 1
        with changed:
            released.append(True)
            changed.notify_all()


def sleep(cycles):
    began = []

    def attempt():
        began.append(began[0] if began else monotonic())
        del began[1:]
        return monotonic() > began[0] + cycles / 2e9

    current_stream().enqueue(attempt)


def in_background(function):
    started = threading.Thread(target=function, name="fake-gpu", daemon=True)
    started.start()
    return started


def _play_device():
    """Where nothing orders two streams, the older goes first."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, b"pt_nccl_watchdg")
    with changed:
        while True:
            for stream in sorted(_busy, key=lambda each: each.stream_id):
                if _advance(stream):
                    changed.notify_all()
                    break
            else:
                changed.wait(0.05 if _busy else None)


def _advance(stream):
    try:
        if not stream._queue[0]():
            return False
    except Exception as error:
        fail(f"CUDA error: device-side assert triggered ({error})")
    stream._queue.popleft()
    stream.done += 1
    if not stream._queue:
        _busy.discard(stream)
    return True


class Capture:
    """`torch.cuda.graph`. What is captured also runs, once."""

    def __init__(self, graph, pool=None, stream=None, capture_error_mode="global"):
        self.stream = stream or Stream()
        self.is_global = capture_error_mode == "global"
        self.spoilt_by = None

    def __enter__(self):
        global _capture
        synchronize()
        self.thread = threading.current_thread()
        self.stream.__enter__()
        _capture = self

    def __exit__(self, *_):
        global _capture
        _capture = None
        self.stream.__exit__()
        current_stream().wait_stream(self.stream)
        if self.spoilt_by:
            raise RuntimeError(
                "CUDA error: operation failed due to a previous error during capture "
                f"({self.spoilt_by})"
            )


def is_capturing():
    return _capture is not None and current_stream() is _capture.stream


def check_capture(call, on_captured=False):
    """For the calls that CUDA holds to be unsafe during a capture."""
    if (capture := _capture) is None:
        return
    own = capture.thread is threading.current_thread()
    mode = thread.capture_mode
    if on_captured or (mode != _RELAXED if own else mode == _GLOBAL and capture.is_global):
        capture.spoilt_by = f"{call} on {threading.current_thread().name}"
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def _forget_parent():
    global changed, _worker
    changed, _worker = threading.Condition(), None
    _busy.clear()
    _defaults.clear()
    contexts.clear()
    waits.clear()


os.register_at_fork(after_in_child=_forget_parent)
