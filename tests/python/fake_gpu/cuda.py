"""`torch.cuda`, and the functions of the driver that Viceroy calls itself."""

import contextlib
import ctypes
import functools
import inspect
import types

import torch

from fake_gpu import streams

# The parts of torch that split groups, and then get NCCL's behaviour.
_TOLD_OF_THE_DEVICE = {"split_group", "_init_one_process_group", "_init_process_groups"}


def _replace(owner, name, replacement):
    if slot := getattr(owner, "fake_slots", {}).get(name):
        slot.__setstate__((replacement, (), None, None))
    else:
        setattr(owner, name, replacement)


def _outside_torch(name, answer, owner=torch.cuda):
    slot = getattr(owner, "fake_slots", {}).get(name)
    original = slot.func if slot else getattr(owner, name)

    def ask(*args, **kwargs):
        frame = streams.caller()
        frame = frame.f_back if frame.f_code.co_name == "tapped" else frame  # Viceroy's.
        is_told = not streams.is_torch(frame) or frame.f_code.co_name in _TOLD_OF_THE_DEVICE
        return (answer if is_told else original)(*args, **kwargs)

    _replace(owner, name, ask)


def _set_device(device):
    if streams.index_of(device) >= streams.DEVICES:
        raise RuntimeError("CUDA error: invalid device ordinal")
    streams.thread.device = streams.index_of(device)
    streams.touch(streams.thread.device)


@contextlib.contextmanager
def _device(device):
    before, streams.thread.device = streams.thread.device, streams.index_of(device)
    try:
        yield
    finally:
        streams.thread.device = before


def _set_sync_debug_mode(mode):
    streams.sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)


def _properties(device=None):
    uuid = f"00000000-0000-0000-0000-{streams.index_of(device):012}"
    return types.SimpleNamespace(name="Stand-in", uuid=uuid, total_memory=80 << 30)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int))
def _exchange_capture_mode(mode):
    mode[0], streams.thread.capture_mode = streams.thread.capture_mode, mode[0]
    return 0


def _count_devices(count):
    ctypes.cast(count, ctypes.POINTER(ctypes.c_int))[0] = streams.DEVICES
    return 0


class _Library(ctypes.CDLL):
    def __new__(cls, name, *args, **kwargs):
        if name == "libcuda.so.1":
            return types.SimpleNamespace(
                cuInit=lambda flags: 0,
                cuDeviceGetCount=_count_devices,
                cuThreadExchangeStreamCaptureMode=_exchange_capture_mode,
            )
        return super().__new__(cls)


def _enable_for_the_device(kind):
    """torch would turn it off, since it is told of no GPU."""
    original = kind.__init__

    @functools.wraps(original)
    def initialize(self, *args, **kwargs):
        given = inspect.signature(original).bind(self, *args, **kwargs).arguments
        original(**given | {list(inspect.signature(original).parameters)[1]: "cpu"})

    kind.__init__ = initialize


def install():
    ctypes.CDLL = _Library
    _enable_for_the_device(torch.autocast)
    _enable_for_the_device(torch.amp.GradScaler)
    torch.accelerator.set_device_index = _set_device
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: 0
    torch.version.cuda = "13.0"
    cuda = torch.device("cuda")
    _outside_torch("is_available", lambda: True, torch.accelerator)
    _outside_torch("current_accelerator", lambda **_: cuda, torch.accelerator)
    answers = {
        "is_available": lambda: True,
        "is_initialized": lambda: bool(streams.contexts),
        "device_count": lambda: streams.DEVICES,
        "is_current_stream_capturing": streams.is_capturing,
    }
    for name, answer in answers.items():
        _outside_torch(name, answer)
    replacements = {
        "Stream": streams.Stream,
        "Event": streams.Event,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "set_stream": streams.set_stream,
        "stream": streams.using,
        "synchronize": streams.synchronize,
        "_sleep": streams.sleep,
        "graph": streams.Capture,
        "CUDAGraph": lambda: types.SimpleNamespace(replay=lambda: None),
        "device": _device,
        "set_device": _set_device,
        "current_device": lambda: streams.thread.device,
        "set_sync_debug_mode": _set_sync_debug_mode,
        "get_sync_debug_mode": lambda: streams.sync_debug_mode,
        "max_memory_allocated": lambda device=None: 0,
        "mem_get_info": lambda device=None: (1 << 30, 80 << 30),
        "get_device_properties": _properties,
        "get_device_capability": lambda device=None: (9, 0),
        "is_bf16_supported": lambda including_emulation=True: True,
        "get_device_name": lambda device=None: _properties(device).name,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }
    for name, replacement in replacements.items():
        _replace(torch.cuda, name, replacement)
