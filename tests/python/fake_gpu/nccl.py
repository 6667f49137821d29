"""ProcessGroupNCCL as torch has it since 2.8, with gloo to move the bytes.

A communicator is made within its first operator, which blocks until every member has come. After
that an operator only enqueues. A dead peer is a hang, as it is between the GPUs of one host.
"""

import ctypes
import functools
import inspect
import os
import sys
import types
import warnings
import weakref
from datetime import timedelta
from time import monotonic

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from fake_gpu import memory, streams

__name__ = memory.__name__

Key, KeySet = torch._C.DispatchKey, torch._C.DispatchKeySet
_CUDA = torch.device("cuda")
_FOR_EVER = timedelta(days=20)
_P2P = {"send": "dst", "recv_": "src"}
_UNSUPPORTED = ("recv_any_source_", "monitored_barrier_", "allgather_coalesced_")

_library = torch.library.Library("c10d", "IMPL")
_backends = weakref.WeakKeyDictionary()
_works = []


def backend_of(group=None):
    return _backends[group or dist.group.WORLD]


class _Future(torch.futures.Future):
    """Complete at once. Its callbacks run on a stream from the pool, which waits for the work."""

    def __init__(self, outputs, end):
        super().__init__()
        self._end = end
        self.set_result(outputs)

    def _on_another_stream(self, callback):
        with streams.using(stream := streams.Stream(self._end._stream.device_index)):
            stream.wait_event(self._end)
            return callback(self), stream.record_event()

    def add_done_callback(self, callback):
        self._on_another_stream(callback)

    def then(self, callback):
        return _Future(*self._on_another_stream(callback))

    def wait(self):
        self._end.wait(streams.current_stream(self._end._stream.device_index))
        return self.value()


class _Progress:
    """What the device and the watchdog know of a Work, which is without its tensors."""

    def __init__(self, backend):
        self.start, self.end = streams.Event(True), streams.Event(True)
        self.deadline = monotonic() + backend.options._timeout.total_seconds()
        self.error = None
        self.is_awaited = False  # With a timeout, which is then the caller's to report.
        self.result = torch.futures.Future()


class Work(dist.Work):
    def __init__(self, backend, progress, tensors, is_barrier=False):
        super().__init__()
        self._backend, self._progress, self._tensors = backend, progress, tensors
        self._is_barrier = is_barrier
        _works.append(self)

    def synchronize(self):
        self._progress.end.wait(streams.current_stream(self._progress.end._stream.device_index))

    def wait(self, *args, **kwargs):
        return self._call("wait", *args, **kwargs)

    def get_future(self):
        return self._call("get_future")

    def _call(self, name, *args, **kwargs):
        """NCCL's is a plain `dist.Work`, so Python goes through that class, and C++ does not."""
        if name in sys._getframe(2).f_code.co_names:
            return getattr(dist.Work, name)(self, *args, **kwargs)
        return getattr(self, f"_{name}")(*args, **kwargs)

    def _wait(self, timeout=timedelta(0)):
        self.synchronize()
        progress = self._progress
        if timeout:
            progress.deadline = monotonic() + timeout.total_seconds()
            progress.is_awaited = True
        if timeout or self._is_barrier or self._backend.blocking_wait:
            streams.wait_until(lambda: progress.error or progress.end.is_reached())
        if progress.error:
            raise progress.error
        return True

    def is_completed(self):
        return self._progress.error is not None or self._progress.end.query()

    def is_success(self):
        raise NotImplementedError("WorkNCCL::isSuccess() is deprecated")

    def exception(self):
        """pybind11 has no conversion for a std::exception_ptr."""
        raise TypeError("Unable to convert function return value to a Python type!")

    def result(self):
        return self._tensors

    def _get_future(self):
        if streams.is_torch(streams.caller()):  # C++ will wait for it, where that cannot be seen.
            self.synchronize()
        return _Future(self._tensors, self._progress.end)

    def get_future_result(self):
        return self._progress.result

    def _get_duration(self):
        if not self._backend.is_timed:
            raise RuntimeError("getDuration only works if timing was enabled")
        return self._progress.start.elapsed_time(self._progress.end)


def drop_unused_works():
    """The dispatcher holds only the C++ half of a Work, so the other must stay until both are
    unused. pybind11's object points to the c10d::Work, whose count follows its vtable."""
    with streams.changed:
        for index in reversed(range(len(_works))):
            native = ctypes.c_size_t.from_address(id(_works[index]) + object.__basicsize__).value
            holders = ctypes.c_uint32.from_address(native + 8).value
            if holders == 1 and sys.getrefcount(_works[index]) == 2:
                del _works[index]


class _Communicator:
    def __init__(self, store, rank, size, device):
        if rank == 0:
            store.set("id", "ncclUniqueId")
        else:
            store.get("id")  # With the store's own timeout. What follows has none.
        # With more devices this is not checked, so that tests for gloo need not choose theirs.
        if streams.DEVICES == 1 and store.add(f"host {os.environ.get('NCCL_HOSTID')}", 1) > 1:
            raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected")
        self.gloo = dist.ProcessGroup(store, rank, size)
        kind = dist.ProcessGroup.BackendType.GLOO
        self.gloo._set_default_backend(kind)
        backend = dist.ProcessGroupGloo(store, rank, size, _FOR_EVER)
        self.gloo._register_backend(torch.device("cpu"), kind, backend)
        self.stream = streams.Stream(device)
        self.latest = streams.Event()  # NCCL runs a communicator's kernels in the order of launch.


class Backend:
    supports_coalescing = supports_splitting = True

    def __init__(self, store, rank, size, timeout, beside_gloo=False):
        self._store, self._rank, self._size = store, rank, size
        self.options = types.SimpleNamespace(_timeout=timeout)
        self.beside_gloo = beside_gloo
        self.blocking_wait = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
        self.is_timed = self.is_eager = False
        self.batch = self.failure = None
        self._communicators = {}

    def name(self):
        return "nccl"

    def _set_default_timeout(self, timeout):
        self.options._timeout = timeout

    set_timeout = _set_default_timeout

    def _set_sequence_number_for_group(self): ...

    def perform_nocolor_split(self, device): ...

    def eager_connect_single_device(self, device):
        self.is_eager = True
        self.communicator(streams.index_of(device))

    def fail(self, message):
        with streams.changed:
            self.failure = self.failure or message
            streams.changed.notify_all()

    def abort(self):
        self.fail("NCCL communicator was aborted")

    def communicator(self, device, peer=None):
        key = "all" if peer is None else ":".join(map(str, sorted((self._rank, peer))))
        if key not in self._communicators:
            place = (self._rank, self._size) if peer is None else (int(self._rank > peer), 2)
            store = dist.PrefixStore(f"nccl/{key}", self._store)
            self._communicators[key] = _Communicator(store, *place, device)
        return self._communicators[key]

    def launch(self, communicator, calls, is_async):
        """`calls` are operators with their arguments, which make progress together."""
        device = communicator.stream.device_index
        stream = current = streams.current_stream(device)
        if is_async:
            (stream := communicator.stream).wait_stream(current)
        progress = _Progress(self)
        borrowed, give_back = memory.borrow([arguments for _, arguments in calls])
        operators, done, started = [op for op, _ in calls], [], []

        def move_bytes():
            try:
                results = [
                    op.redispatch(KeySet(Key.CPU), **arguments)
                    for op, arguments in zip(operators, borrowed, strict=True)
                ]
                for result in results:
                    dist.Work.unbox(result[1] if isinstance(result, tuple) else result).wait()
            except RuntimeError:
                return
            with streams.changed:
                done.append(True)
                streams.changed.notify_all()

        def attempt():
            started[:] = started or [streams.in_background(move_bytes)]
            if not done and not self._has_failed(progress):
                return False
            progress.result.set_result(2 if progress.error else 0)  # c10d::WorkResult
            return give_back()

        stream.wait_event(communicator.latest)
        progress.start.record(stream)
        stream.enqueue(attempt)
        progress.end.record(stream)
        communicator.latest = progress.end
        return progress

    def _has_failed(self, progress):
        """What torch's watchdog does, or a blocking wait."""
        if not self.failure and monotonic() > progress.deadline:
            self.failure = "Watchdog caught collective operation timeout"
            handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
            is_awaited = self.blocking_wait or progress.is_awaited
            if handling in "13" and not is_awaited:
                print(self.failure, file=sys.stderr, flush=True)
                os.abort()
        if self.failure:
            progress.error = dist.DistBackendError(self.failure)
        return bool(self.failure)

    def run(self, op, arguments):
        name = op.overloadpacket.__name__
        if name in _UNSUPPORTED:
            raise RuntimeError(f"ProcessGroupNCCL does not support {name}")
        if self.failure and "aborted" in self.failure:
            raise dist.DistBackendError(self.failure)
        tensors = memory.tensors_in(arguments)
        device = memory.memory_of(tensors[0]).device
        is_async = arguments.get("async_op", True)
        peer = arguments.get(_P2P.get(name))
        in_pair = peer is not None and self.batch is None and not self.is_eager
        communicator = self.communicator(device, peer if in_pair else None)
        changes = {"process_group": communicator.gloo.boxed(), "timeout": -1, "tag": 0}
        changes |= {_P2P[name]: int(peer > self._rank)} if in_pair else {}
        call = op, {key: changes.get(key, value) for key, value in arguments.items()}
        if self.batch is not None:
            self.batch.append((communicator, call))
            return None
        progress = self.launch(communicator, [call], is_async)
        outputs = memory.tensors_in(next(iter(arguments.values())))
        work = Work(self, progress, outputs, name == "barrier")
        if not is_async and (name == "barrier" or self.blocking_wait):
            work._wait()
        return work if is_async else None

    def end_batch(self):
        batch, self.batch = self.batch, None
        if not batch:
            return None
        calls = [call for _, call in batch]
        return Work(self, self.launch(batch[0][0], calls, True), [])


def _kernel(op):
    schema = op._schema

    def kernel(*args):
        arguments = dict(zip((each.name for each in schema.arguments), args, strict=False))
        work = backend_of(dist.ProcessGroup.unbox(arguments["process_group"])).run(op, arguments)
        boxed = dist.Work.boxed(work)
        return (args[0], boxed) if len(schema.returns) == 2 else boxed

    return kernel


def _dispatch(op, args, kwargs):
    """Goes on to BackendSelect, with the key that the tensors would have had."""
    drop_unused_works()
    names = [each.name for each in op._schema.arguments]
    backend = _backends.get(dist.ProcessGroup.unbox(args[names.index("process_group")]))
    tensors = memory.tensors_in(args)
    on_device = any(map(memory.memory_of, tensors)) and op is not torch.ops.c10d.barrier.default
    if any(tensor.is_meta for tensor in tensors):
        key = Key.Meta
    elif backend and (on_device or not backend.beside_gloo):
        key = Key.CUDA
        for tensor in tensors:  # torch's own may be on the host, since it was told of no device.
            memory.put_on_device(tensor, streams.thread.device)
    else:
        key = Key.CPU
        if on_device:
            streams.synchronize()
        for tensor in tensors:
            memory.settle(tensor)
    keys = KeySet(key)
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), Key.BackendSelect):
        keys = keys | KeySet(Key.BackendSelect)
    return op._handle.redispatch_boxed(keys, *args, **kwargs)


def _making_groups(original):
    @functools.wraps(original)
    def make(*args, **kwargs):
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if "nccl" not in (named := given["backend"]):
            return original(**given)
        beside_gloo, device = "gloo" in named, given.get("device_id")
        changes = {"backend": dist.Backend("gloo" if beside_gloo else "fake"), "device_id": None}
        group, store = original(**{**given, **changes, "backend_options": None})
        if isinstance(group, dist.ProcessGroup):
            c10d._world.pg_map[group] = (named, store)
            place = group.rank(), group.size()
            _backends[group] = Backend(store, *place, given["timeout"], beside_gloo)
            if device:
                group.bound_device_id = device
                _backends[group].eager_connect_single_device(device)
        return group, store

    return make


def _joining(original):
    """So that one suite serves both, a world that asks for gloo gets NCCL."""

    @functools.wraps(original)
    def join(backend=None, *args, **kwargs):
        return original("nccl" if backend in (None, "gloo") else backend, *args, **kwargs)

    return join


def _on_any_device(original):
    """Given `device_ids`, torch would look for a real one."""

    @functools.wraps(original)
    def call(*args, device_ids=None, **kwargs):
        return original(*args, **kwargs)

    return call


def _split(group, backend, ranks, timeout=None, opts=None, group_name=None, **_):
    """ncclCommSplit waits for every rank of the parent."""
    backend.communicator(streams.thread.device).gloo.barrier().wait()
    if group.rank() not in ranks:
        return None
    store, rank = dist.PrefixStore(f"{group_name}/", backend._store), ranks.index(group.rank())
    made = dist.ProcessGroup(store, rank, len(ranks))
    kind = dist.ProcessGroup.BackendType.CUSTOM
    made._set_default_backend(kind)
    made._register_backend(torch.device("cpu"), kind, _create_fake(rank, len(ranks)))
    made._set_group_name(group_name)
    _backends[made] = Backend(store, rank, len(ranks), timeout or backend.options._timeout)
    _backends[made].eager_connect_single_device(group.bound_device_id)
    return made


def _create_fake(rank, size):
    return torch._C._distributed_c10d.FakeProcessGroup._create_internal(rank, size)


def _replace_method(name, replacement):
    original = getattr(dist.ProcessGroup, name)

    def method(group, *args, **kwargs):
        backend = _backends.get(group)
        if backend is None or (backend.beside_gloo and args[:1] == (torch.device("cpu"),)):
            return original(group, *args, **kwargs)
        return replacement(group, backend, *args, **kwargs)

    setattr(dist.ProcessGroup, name, method)


def _replace_method_of_works(name):
    original = getattr(dist.Work, name)

    def method(self, *args, **kwargs):
        chosen = getattr(Work, f"_{name}") if isinstance(self, Work) else original
        return chosen(self, *args, **kwargs)

    method.__code__ = method.__code__.replace(co_name=name)  # So pybind11 sees no override.
    setattr(dist.Work, name, method)


def install():
    import torch.testing._internal.distributed.fake_pg

    memory.run_collective = _dispatch
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("c10d::"):
            op = getattr(torch.ops.c10d, name := qualified.removeprefix("c10d::")).default
            if "process_group" in str(op._schema):
                with warnings.catch_warnings(action="ignore"):
                    _library.impl(name, _kernel(op), "CUDA", allow_override=True)
    methods = {
        "name": lambda group, backend: "nccl",
        "_get_backend": lambda group, backend, device: backend,
        "_enable_collectives_timing": lambda group, backend: setattr(backend, "is_timed", True),
        "_start_coalescing": lambda group, backend, device: setattr(backend, "batch", []),
        "_end_coalescing": lambda group, backend, device: backend.end_batch(),
        "abort": lambda group, backend: backend.abort(),
        "split_group": _split,
    }
    for name, replacement in methods.items():
        _replace_method(name, replacement)
    for name in ("wait", "get_future"):
        _replace_method_of_works(name)
    c10d.default_pg_nccl_timeout = dist.constants.default_pg_nccl_timeout = timedelta(minutes=10)
    torch.cuda.nccl.version = lambda: (2, 28, 9)
    os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "0")  # Nothing here dumps.
    c10d._new_process_group_helper = _making_groups(c10d._new_process_group_helper)
    ddp = torch.nn.parallel.DistributedDataParallel
    dist.barrier, ddp.__init__ = _on_any_device(dist.barrier), _on_any_device(ddp.__init__)
    dist.init_process_group = c10d.init_process_group = _joining(c10d.init_process_group)
