"""What can be lent, what is refused, and how long memory is kept."""

import array
import ctypes
import functools
import gc
import mmap
import pickle
import threading
import weakref
from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from viceroy._native import rdma as native
from viceroy.rdma import RDMAAction, RDMABuffer, _storages

DATA = bytes(range(16))
KINDS = {
    "bytearray": lambda data: bytearray(data),
    "memoryview": lambda data: memoryview(bytearray(data)).cast("f"),
    "array": lambda data: array.array("i", data),
    "mmap": lambda data: (memory := mmap.mmap(-1, 16), memory.write(data))[0],
    "numpy": lambda data: numpy.frombuffer(data, numpy.int16).copy(),
    "record": lambda data: numpy.frombuffer(data, [("Odd", "i4"), ("b", "f4")]).copy(),
    "bfloat16": lambda data: torch.frombuffer(bytearray(data), dtype=torch.bfloat16).clone(),
    "parameter": lambda data: torch.nn.Parameter(torch.frombuffer(bytearray(data), dtype=float)),
    "slice": lambda data: torch.frombuffer(bytearray(8) + data, dtype=torch.int32).clone()[2:],
}


def read(buffer):
    target = bytearray(buffer.size())
    buffer.read_into(target).get()
    return target


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_each_kind_of_memory_serves_at_both_ends(make):
    buffer, target = RDMABuffer(make(DATA)), make(bytes(16))
    assert buffer.size() == 16
    buffer.read_into(target).get()
    buffer.write_from(make(DATA[::-1])).get()
    assert (read(RDMABuffer(target)), read(buffer)) == (DATA, DATA[::-1])


@pytest.mark.parametrize("nothing", [b"", numpy.ones((0, 3)), torch.ones(0)])
def test_an_empty_write_changes_nothing(nothing):
    buffer = RDMABuffer(bytearray(DATA))
    buffer.write_from(nothing).get()
    assert read(buffer) == DATA


def test_the_local_end_may_have_any_shape():
    target = torch.zeros(2, 3)
    RDMABuffer(torch.arange(6.0)).read_into(target).get()
    assert target.tolist() == [[0, 1, 2], [3, 4, 5]]


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


def stale(make):
    tensor = torch.ones(4)
    view = make(tensor)
    tensor.share_memory_()
    return view


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(8)[::2], r"not contiguous \(shape \(4,\), strides \(2,\)\)"),
        (lambda: numpy.ones((2, 2)).T, "not contiguous"),
        (lambda: torch.ones(4).to_sparse(), "sparse"),
        (lambda: torch.ones(4, device="meta"), "is on meta"),
        (lambda: torch.ones(4, dtype=torch.cfloat).conj(), "lazy conjugate"),
        (freed, "its storage was freed"),
        (lambda: stale(torch.Tensor.numpy), "a view of memory that has since moved"),
        (lambda: stale(torch.from_dlpack), "a view of memory that has since moved"),
        (lambda: numpy.array([None] * 4), "holds Python objects"),
        (lambda: [1, 2, 3, 4], "is of type list"),
    ],
)
def test_unsuitable_memory_is_refused_at_once_in_every_role(make, cause):
    buffer = RDMABuffer(bytearray(16))
    for use in (RDMABuffer, buffer.read_into, buffer.write_from):
        with pytest.raises(ValueError, match=cause):
            use(make())


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda buffer: RDMABuffer(torch.ones(2, 2)), "must be 1-D, and has 2"),
        (lambda buffer: RDMABuffer(torch.ones(0)), "is empty"),
        (lambda buffer: buffer.read_into(bytearray(15)), "has 15 bytes, and the buffer has 16"),
        (lambda buffer: buffer.write_from(bytes(17)), "has 17 bytes, and the buffer only 16"),
        (lambda buffer: buffer.read_into(bytes(16)), "the target of a read is read-only"),
        (lambda buffer: RDMABuffer(DATA).write_from(b"x"), "made from read-only memory"),
        (lambda buffer: buffer.drop(timeout=-1), "seconds above 0, not -1"),
        (lambda buffer: buffer.write_from(b"x", timeout=float("nan")), "not nan"),
    ],
)
def test_misuse_names_its_cause_and_changes_nothing(misuse, cause):
    buffer = RDMABuffer(bytearray(DATA))
    with pytest.raises(ValueError, match=cause):
        misuse(buffer)
    assert read(buffer) == DATA


def test_actions_refuse_swapped_arguments_and_atomics():
    buffer = RDMABuffer(bytearray(4))
    with pytest.raises(TypeError, match="not of type bytearray"):
        RDMAAction().read_remote(bytearray(4), bytearray(4))
    with pytest.raises(NotImplementedError, match="atomic"):
        RDMAAction().fetch_add(buffer, bytearray(8), 1)
    assert RDMAAction().submit().get() is None


def test_an_action_refuses_just_the_overlaps_that_race():
    memory = memoryview(bytearray(24))
    buffers = {size: RDMABuffer(bytearray(size)) for size in range(1, 7)}

    @settings(derandomize=True, database=None, deadline=None)
    @given(st.lists(st.tuples(st.booleans(), st.integers(0, 18), st.integers(1, 6)), max_size=8))
    def check(steps):
        action, targets, sources = RDMAAction(), set(), set()
        for reads, begin, size in steps:
            local, span = memory[begin : begin + size], set(range(begin, begin + size))
            add = action.read_remote if reads else action.write_remote
            arguments = (local, buffers[size]) if reads else (buffers[size], local)
            if span & (targets | sources if reads else targets):
                with pytest.raises(ValueError, match="overlaps"):
                    add(*arguments)
            else:
                add(*arguments)
                (targets if reads else sources).update(span)

    check()


def test_a_handle_is_small_whatever_it_holds():
    buffer = RDMABuffer(bytearray(1 << 20))
    assert len(pickle.dumps(buffer)) < 600
    assert pickle.loads(pickle.dumps(buffer)) == buffer


def test_memory_is_kept_until_the_drop_and_no_longer():
    memory, gone = numpy.arange(4), threading.Event()
    weakref.finalize(memory, gone.set)
    sent = pickle.dumps(RDMABuffer(memory))
    del memory
    gc.collect()
    buffer = pickle.loads(sent)
    assert not gone.is_set() and read(buffer) == numpy.arange(4).tobytes()
    buffer.drop().get()
    assert gone.wait(30)


def test_lent_memory_cannot_be_resized_until_its_last_drop():
    tensor, raw = torch.ones(8), bytearray(8)
    first, second, third = RDMABuffer(tensor[:4]), RDMABuffer(tensor[4:]), RDMABuffer(raw)
    first.drop().get()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    with pytest.raises(BufferError):
        raw.clear()
    second.drop().get()
    third.drop().get()
    raw.clear()
    assert tensor.resize_(1000)[:8].tolist() == [1] * 8


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, torch.Tensor.set_])
def test_a_tensor_that_moves_leaves_its_buffer_the_old_memory(move):
    tensor = torch.ones(1 << 20)  # Large enough to be unmapped when it is freed.
    buffer = RDMABuffer(tensor)
    move(tensor)
    tensor.fill_(2)
    assert read(buffer) == torch.ones(1 << 20).numpy().tobytes()
    buffer.drop().get()
    assert (tensor == 2).all()


def test_a_shared_tensor_that_is_lent_cannot_be_resized_and_stays_shared():
    tensor = torch.ones(1 << 20).share_memory_()
    address, buffer = tensor.data_ptr(), RDMABuffer(tensor)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert tensor.is_shared() and tensor.share_memory_().data_ptr() == address
    assert read(buffer) == torch.ones(1 << 20).numpy().tobytes()
    buffer.drop().get()
    assert tensor.is_shared() and tensor.untyped_storage().resizable()


@pytest.mark.parametrize("shared", [True, False])
def test_a_mapped_tensor_that_is_shared_anew_leaves_its_buffer_the_old_pages(tmp_path, shared):
    (file := tmp_path / "weights").write_bytes(bytes(8192))
    tensor = torch.from_file(str(file), shared, 8192, dtype=torch.uint8)
    buffer = RDMABuffer(tensor[5000:5004])
    buffer.write_from(b"sent").get()
    assert bytes(tensor[5000:5004]) == b"sent"
    # As torch.multiprocessing does under the strategy "file_system", which leaves a helper running.
    tensor.untyped_storage()._swap_data_ptr_(torch.UntypedStorage._new_using_fd_cpu(8192))
    assert read(buffer) == b"sent"
    buffer.drop().get()
    del tensor
    assert str(file) not in Path("/proc/self/maps").read_text()


VIEWS = {
    "array": lambda t: t.numpy(),
    "slice": lambda t: t.numpy()[4:].view("u1"),
    "memoryview": lambda t: memoryview(t.numpy()).cast("B")[16:],
    "array of a memoryview": lambda t: numpy.frombuffer(memoryview(t.numpy()), "f4"),
    "as_strided": lambda t: numpy.lib.stride_tricks.as_strided(t.numpy()),
    "ctypes": lambda t: numpy.ctypeslib.as_ctypes(t.numpy()),
    "ctypes from_buffer": lambda t: (ctypes.c_float * len(t)).from_buffer(t.numpy()),
    "from_numpy": lambda t: torch.from_numpy(t.numpy())[4:],
    "frombuffer": lambda t: torch.frombuffer(t.numpy(), dtype=t.dtype),
    "from_dlpack": lambda t: torch.from_dlpack(t[4:]),
    "to_dlpack": lambda t: torch.from_dlpack(torch.utils.dlpack.to_dlpack(t)),
    "NumPy's from_dlpack": numpy.from_dlpack,
    "slice of a storage": lambda t: torch.empty(0).set_(t.untyped_storage()[16:]),
    "a chain": lambda t: torch.from_dlpack(torch.from_dlpack(t).numpy()).numpy(),
}


@pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS)
def test_a_view_of_a_tensor_that_moves_leaves_its_buffer_the_old_memory(make):
    tensor = torch.ones(9 << 20)  # Past the size up to which malloc may keep what is freed.
    address, buffer = tensor.data_ptr(), RDMABuffer(make(tensor))
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    tensor.share_memory_()[-1] = 2
    assert (numpy.frombuffer(read(buffer), "f4") == 1).all()
    buffer.drop().get()
    assert not is_mapped(address + (18 << 20))
    assert tensor.is_shared() and tensor[-2:].tolist() == [1, 2]


def is_mapped(address):
    spans = (
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines()
    )
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


def test_an_alias_that_moves_leaves_its_buffer_the_old_memory():
    alias = torch.from_numpy(numpy.ones(9 << 20, "f4"))
    buffer = RDMABuffer(alias)
    alias.share_memory_()[-1] = 2
    assert (numpy.frombuffer(read(buffer), "f4") == 1).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda raw: torch.frombuffer(raw, dtype=torch.uint8),
        lambda raw: numpy.ndarray(16, "u1", raw),
    ],
)
def test_what_a_lent_alias_has_borrowed_cannot_be_resized_or_closed(make):
    for raw, free in [(bytearray(16), bytearray.clear), (mmap.mmap(-1, 16), mmap.mmap.close)]:
        buffer = RDMABuffer(make(raw))
        with pytest.raises(BufferError):
            free(raw)
        buffer.drop().get()
        free(raw)


def test_a_torch_whose_storages_are_laid_out_otherwise_is_refused(monkeypatch):
    class Shifted(ctypes.Structure):
        _fields_ = (("new", ctypes.c_size_t), *_storages.StorageFields._fields_)

    buffer = RDMABuffer(bytearray(16))
    monkeypatch.setattr(_storages, "StorageFields", Shifted)
    _storages._check_fields.cache_clear()
    for use in (RDMABuffer, lambda tensor: buffer.read_into(tensor).get()):
        with pytest.raises(ValueError, match="lays out its storages in a way"):
            use(torch.ones(4))


def test_the_old_shape_can_be_restored_after_a_refused_resize():
    tensor = torch.ones(4)
    buffer = RDMABuffer(tensor)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1000)
    assert tensor.resize_(4).numpy().tobytes() == read(buffer)


def test_a_target_that_shrinks_before_the_wait_is_refused():
    target = torch.zeros(4)
    reading = RDMABuffer(torch.ones(4)).read_into(target)
    target.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its storage was freed"):
        reading.get()


@pytest.mark.parametrize(
    ("make", "view"),
    [(torch.zeros, lambda t: t), (functools.partial(numpy.zeros, dtype="f4"), torch.from_numpy)],
    ids=["a tensor", "an array"],
)
def test_what_a_card_registered_is_reused_and_ends_with_its_owner(monkeypatch, make, view):
    """The guest with Soft-RoCE is too slow for torch, so allocations here claim a card."""

    class Registered(native.Allocation):
        registered = True

        def __init__(self):
            super().__init__()
            made.append(weakref.ref(self))

    buffer, target, made = RDMABuffer(torch.ones(4)), make(8), []
    monkeypatch.setattr(native, "Allocation", Registered)
    buffer.read_into(target).get()
    buffer.read_into(view(target)[4:]).get()
    (allocation,) = made
    with pytest.raises(RuntimeError, match="not resizable"):
        view(target).untyped_storage().resize_(0)
    assert allocation() is not None and target.tolist() == [1] * 8
    del target
    assert allocation() is None
