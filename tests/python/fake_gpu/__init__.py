"""A stand-in for CUDA and NCCL on a CPU, which keeps their contract as torch's source gives it.

Once it is installed, every tensor that the program makes is on the device, and work on it is only
enqueued. Callers outside torch are told so; torch's own modules go on seeing a CPU, and so DDP and
FSDP2 run. The fixture `on_fake_gpu` installs it in each process that a test starts.

It does not imitate speed, the caching allocator, or the replay of a graph.
"""

import contextlib
import functools
import gc

from fake_gpu import autograd, cuda, memory, nccl, streams, tensors


@functools.cache
def install():
    """After torch has been imported, and before Viceroy hooks it."""
    for part in (memory, tensors, cuda, nccl, autograd):
        part.install()


@contextlib.contextmanager
def held():
    """The current stream stands still within, so a wait for it on this thread raises."""
    with streams.hold():
        yield


def waits():
    """Each time that a thread has waited for the device, as "thread file:line"."""
    return list(streams.waits)


def captured():
    """Each operator that a CUDA graph has taken in, as "name file:line"."""
    return list(streams.captured)


def contexts():
    """The indexes of the devices on which this process has a context."""
    return set(streams.contexts)


def is_freed(reference):
    """Of a weak reference to a storage. Work that is still queued does not keep one alive."""
    gc.collect()
    nccl.drop_unused_works()
    return reference() is None


def fail_network(group=None):
    """The group's pending and later collectives end with ncclRemoteError."""
    nccl.backend_of(group).fail("NCCL error: ncclRemoteError: remote process exited")


def fail_device():
    """A device-side assert: from now on, every use of the device raises."""
    streams.fail("CUDA error: device-side assert triggered")
