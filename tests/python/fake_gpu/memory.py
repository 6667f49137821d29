"""Device memory, and a dispatch mode that enqueues operators on it.

Queued work reads and writes a shadow of each storage, so that, as on a GPU, it keeps none alive.
The shadow is copied back when the program next uses a storage that nothing is queued for. An
operator whose storages have nothing queued runs at once, which no program can tell from later.
"""

import contextlib
import ctypes
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _push_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from fake_gpu import streams

# Its frames stand where torch has native code, so whoever walks the stack must pass over them.
__name__ = "torch._fake_gpu"

HOST = -1
aten = torch.ops.aten
_COPY_BYTES = ctypes.PyDLL(None).memmove
_COPY_BYTES.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_READ_ON_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_BACKEND_SELECT = torch._C.DispatchKey.BackendSelect
#: Set by nccl.py.
run_collective = None


class _PerThread(threading.local):
    place = None  # Of the tensors that are being made.


_thread = _PerThread()


class Memory:
    def __init__(self, device):
        self.device, self.shadow, self.queued = device, None, 0


def memory_of(tensor):
    """None for a host's."""
    with torch._C.DisableTorchFunction():
        tensor = getattr(tensor, "_local_tensor", tensor)
        if tensor.layout is not torch.strided or not torch._C._has_storage(tensor):
            return None
        return getattr(tensor.untyped_storage(), "fake_memory", None)


def put_on_device(tensor, device):
    if tensor.layout is torch.strided and not tensor.is_meta and not memory_of(tensor):
        tensor.untyped_storage().fake_memory = Memory(device)
        streams.touch(device)


@contextlib.contextmanager
def placed(device):
    before, _thread.place = _thread.place, device
    try:
        yield
    finally:
        _thread.place = before


@contextlib.contextmanager
def unseen():
    """For the stand-in's own operators."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), placed(HOST):
        yield


def settle(tensor):
    """Makes its own bytes true, unless work on them is queued."""
    with streams.changed:
        if (memory := memory_of(tensor)) and memory.shadow is not None and not memory.queued:
            storage, shadow = tensor.untyped_storage(), memory.shadow
            size = min(storage.nbytes(), shadow.nbytes())
            _COPY_BYTES(storage.data_ptr(), shadow.data_ptr(), size)
            memory.shadow = None


def _on_shadow(tensor):
    if (memory := memory_of(tensor)) is None:
        return tensor.clone()
    if memory.shadow is None:
        storage = tensor.untyped_storage()
        memory.shadow = torch.UntypedStorage(storage.nbytes())
        _COPY_BYTES(memory.shadow.data_ptr(), storage.data_ptr(), storage.nbytes())
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(memory.shadow, *layout)


def borrow(values):
    """The same values with their tensors on shadows, and what to call when done with those."""
    with streams.changed, unseen():
        memories = [each for tensor in tensors_in(values) if (each := memory_of(tensor))]
        borrowed = tree_map_only(torch.Tensor, lambda each: _on_shadow(each.detach()), values)
        for memory in memories:
            memory.queued += 1

    def give_back():
        with streams.changed:
            for memory in memories:
                memory.queued -= 1
        return True

    return borrowed, give_back


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _enqueue(stream, func, args, kwargs):
    """Runs it now on zeros, for its errors and the shapes of its results, and later in earnest."""
    originals = {}

    def zeros(tensor):
        made = tensor.new_empty_strided(tensor.shape, tensor.stride()).zero_()
        originals[id(made)] = tensor, made
        return made

    with unseen():
        trial_args, trial_kwargs = tree_map_only(torch.Tensor, zeros, (args, kwargs))
        trial = func(*trial_args, **trial_kwargs)
        for tensor, made in originals.values():
            if tensor.shape != made.shape:  # An `out` argument.
                tensor.resize_(made.shape)
    fresh = [None if id(each) in originals else each for each in tensors_in(trial)]
    for tensor in tensors_in(fresh):
        put_on_device(tensor, stream.device_index)
    (args, kwargs, targets), give_back = borrow((args, kwargs, fresh))

    def run():
        for target, result in zip(targets, tensors_in(func(*args, **kwargs)), strict=True):
            if target is not None:
                target.copy_(result)
        return give_back()

    stream.enqueue(run)
    return tree_map_only(torch.Tensor, lambda each: originals.get(id(each), [each])[0], trial)


def _copy_to_host(stream, target, source, non_blocking=False):
    with unseen():
        written = target.detach().fill_(float("nan") if target.is_floating_point() else 85)
    source, give_back = borrow(source)
    stream.enqueue(lambda: written.copy_(source) is not None and give_back())
    if not non_blocking:
        stream.synchronize()
    return target


def _needs_values_on_host(func, args):
    if func is aten.copy_.default:  # DDP's C++ then reads sizes and indexes through a pointer.
        return args[0].dtype in (torch.int32, torch.int64) and streams.is_torch(streams.caller())
    if func is aten.index.Tensor:
        return any(each is not None and each.dtype is torch.bool for each in args[1])
    return not _READ_ON_HOST.isdisjoint(func.tags)


def _is_for_a_device_mesh():
    """Its table of ranks is on the host, whatever the devices are."""
    frame = streams.caller()
    while streams.is_torch(frame) or frame and frame.f_globals.get("__package__") == __package__:
        if frame.f_globals["__name__"].endswith((".device_mesh", "._mesh_layout")):
            return True
        frame = frame.f_back
    return False


def _run(func, args, kwargs):
    given = tensors_in((args, kwargs))
    memories = [each for tensor in given if (each := memory_of(tensor))]
    name, place = func.overloadpacket.__name__, _thread.place
    if getattr(kwargs.get("device"), "type", None) == "cuda":
        place, kwargs = streams.index_of(kwargs["device"]), kwargs | {"device": torch.device("cpu")}
    if func is not aten.lift_fresh.default and (
        func.is_view or torch.Tag.inplace_view in func.tags
    ):
        return func(*args, **kwargs)
    is_factory = not given or name.startswith(("new_", "lift_fresh")) or name.endswith("_like")
    if place is None or not is_factory:
        default = streams.thread.device if not given or name.startswith("lift_fresh") else HOST
        place = memories[0].device if memories else default
        place = HOST if not memories and _is_for_a_device_mesh() else place
    if memories and not is_factory:
        streams.touch(place)
        stream = streams.current_stream(place)
        if streams.is_capturing():
            streams.captured.append(f"{name} {streams.place_of_caller()}")
        if func is aten.copy_.default and not memory_of(args[0]):
            return _copy_to_host(stream, *args, **kwargs)
        uploads = func is aten.copy_.default and len(memories) == 1 and not any(args[2:])
        reads = _needs_values_on_host(func, args)
        if reads or uploads:
            stream.synchronize()
        elif torch.Tag.nondeterministic_seeded in func.tags:  # Draws must keep their order.
            streams.wait_until(lambda: not any(each.queued for each in memories), counts=False)
        for tensor in given:
            settle(tensor)
        may_assert = func is aten.index.Tensor and not reads  # Which only the device can notice.
        if may_assert or any(each.shadow is not None for each in memories):
            if not reads:
                return _enqueue(stream, func, args, kwargs)
            # Another stream is still at work on them.
            streams.wait_until(lambda: not any(each.queued for each in memories), counts=False)
            for tensor in given:
                settle(tensor)
    result = func(*args, **kwargs)
    if place != HOST:
        for tensor in tensors_in(result):
            if name.startswith("lift_fresh") or not any(tensor is each for each in given):
                put_on_device(tensor, place)
    return result


class Device(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Which would import it.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs or {})
        if any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented
        if func.namespace == "c10d":
            with self:
                return run_collective(func, args, kwargs or {})
        if func.namespace == "_c10d_functional":  # Its kernels call c10d's, and Work.wait.
            with self:
                keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _BACKEND_SELECT):
                    keys = keys.add(_BACKEND_SELECT)
                return func.redispatch(keys, *args, **kwargs or {})
        with torch._C.DisableTorchFunction():
            return _run(func, args, kwargs or {})


def install():
    begin = threading.Thread._bootstrap_inner

    def begin_with_device(thread):
        if thread.name == "fake-gpu":
            _thread.place = HOST
            return begin(thread)
        with Device():
            return begin(thread)

    threading.Thread._bootstrap_inner = begin_with_device
    _push_mode(Device())
