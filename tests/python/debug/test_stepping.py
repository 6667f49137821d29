import asyncio
import copy
import ctypes
import os
import time

import pytest

from viceroy import debug
from viceroy.actor import Actor, ActorError, Channel, concurrent_endpoint, current_rank, endpoint


def scale(x):
    y = x * 10  # scale
    return y  # scaled


def numbers():
    yield 1  # yields


class Worker(Actor):
    def __init__(self):
        self.rank = current_rank().rank
        self.going = True

    @endpoint
    def work(self):
        rate = copy.deepcopy(self.rank)  # start
        total = scale(rate)  # calls
        if self.rank == 2:  # branch
            total += 1  # odd
        return (lambda: total + rate)()  # end

    @endpoint
    def iterate(self):
        for number in numbers():  # iterates
            int(f"{number}x")  # raises

    @endpoint
    def spin(self, started):
        started.send(None)
        while self.going: pass  # noqa: E701  # fmt: skip  # spins

    @endpoint
    def block(self, started, fifo):
        word = "before"
        started.send(None)
        os.close(os.open(fifo, os.O_RDONLY))  # blocks
        return word  # unblocked


class Server(Actor):
    def __init__(self):
        self.go = asyncio.Event()

    async def fetch(self, key):
        await asyncio.sleep(0)  # fetching
        return key * 2  # fetched

    @concurrent_endpoint
    async def serve(self, key):
        if key == 1:
            await self.go.wait()  # waits
        value = await self.fetch(key)  # fetches
        self.go.set()  # sets
        return value


def lines(stopped):
    return {rank: frame.line for rank, frame in stopped.where().items()}


def test_a_group_steps_together(spawn, line):
    workers = spawn(Worker)
    debug.break_at(workers, "Worker.work")
    pending = workers.work.call()
    stopped = debug.wait(count=4, timeout=60)
    for move, mark in [
        (stopped.step, "calls"),  # Over the standard library.
        (stopped.step, "scale"),
        (stopped.next, "scaled"),
        (stopped.finish, "calls"),
        (stopped.next, "branch"),
    ]:
        assert lines(move()) == dict.fromkeys(range(4), line(mark))
    stopped.next()
    assert str(stopped).startswith("trainers rank 2:")
    assert lines(stopped.select(2).next()) == {2: line("end")}
    stopped.exec("rate = 1000")  # A cell variable.
    assert stopped.next().ranks == []
    assert list(pending.get(60).values()) == [1000, 1010, 1021, 1030]


def test_a_step_enters_a_library_if_asked_and_next_stops_at_a_breakpoint(spawn, at, line):
    worker = spawn(Worker).slice(hosts=0, gpus=0)
    debug.break_at(worker, "work")
    worker.work.call()
    stopped = debug.wait(timeout=60)
    assert stopped.step(libraries=True).where()[0].function == "deepcopy"
    debug.break_at(worker, at("scaled"))
    assert lines(stopped.finish().next().next()) == {0: line("scaled")}


def test_steps_follow_a_generator_and_stop_at_an_error(spawn, line):
    worker = spawn(Worker).slice(hosts=0, gpus=0)
    debug.break_at(worker, "iterate")
    debug.break_on_error(worker)
    pending = worker.iterate.call()
    stopped = debug.wait(timeout=60)
    assert lines(stopped.step()) == {0: line("yields")}
    assert lines(stopped.next()) == {0: line("raises")}
    assert stopped.next().stops[0].reason == "exception"
    assert stopped.eval("number") == {0: 1}
    stopped.resume()
    with pytest.raises(ActorError, match="1x"):
        pending.get(60)


def test_a_step_over_await_stays_in_its_own_task(spawn, at, line):
    server = spawn(Server).slice(hosts=0, gpus=0)
    debug.break_at(server, at("waits"))
    first = server.serve.call_one(1)
    stopped = debug.wait(timeout=60)
    second = server.serve.call_one(2)  # It runs the same lines, and lets the first go on.
    for move, mark in [
        (stopped.step, "fetches"),
        (stopped.step, "fetching"),
        (stopped.next, "fetched"),
        (stopped.finish, "fetches"),
        (stopped.next, "sets"),
    ]:
        assert (lines(move()), stopped.eval("key")) == ({0: line(mark)}, {0: 1})
    stopped.resume()
    assert (first.get(60), second.get(60)) == (2, 4)


def test_pause_stops_a_loop_of_one_line(spawn, line):
    worker = spawn(Worker).slice(hosts=1, gpus=1)
    port, started = Channel.open()
    pending = worker.spin.call_one(port)
    started.recv().get(60)
    stopped = debug.pause(worker)
    assert lines(stopped) == {3: line("spins")}
    stopped.exec("self.going = False")
    stopped.resume()
    pending.get(60)


def test_pause_inside_native_code_says_so_and_holds_the_rank_afterwards(spawn, line, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    worker = spawn(Worker).slice(hosts=0, gpus=0)
    port, started = Channel.open()
    pending = worker.block.call_one(port, fifo)
    started.recv().get(60)
    while "inside native code" not in str(stopped := debug.pause(worker)):
        stopped.resume()  # It had yet to get there.
    assert lines(stopped) == {0: line("blocks")}
    stopped.exec("word += ' and after'")
    with pytest.raises(TimeoutError, match="did not finish the step"):
        stopped.next(timeout=0.05)
    debug.pause(worker)

    os.close(os.open(fifo, os.O_WRONLY))
    while lines(stopped) != {0: line("unblocked")}:
        time.sleep(0.01)
    assert "native" not in str(debug.paused())
    stopped.resume()
    assert pending.get(60) == "before and after"


def test_a_pause_that_native_code_keeps_out_says_so_and_can_be_called_off(spawn, tmp_path):
    class Hog(Actor):
        @endpoint
        def hold_the_gil(self):
            libc = ctypes.PyDLL(None)
            libc.read(libc.open(bytes(fifo), os.O_RDONLY), ctypes.c_buffer(1), 1)

    os.mkfifo(fifo := tmp_path / "fifo")
    hog = spawn(Hog).slice(hosts=0, gpus=0)
    pending = hog.hold_the_gil.call_one()
    with fifo.open("wb"):
        with pytest.raises(TimeoutError, match="holding the GIL"):
            debug.pause(hog, timeout=0.1)
        debug.resume()
    pending.get(60)


def test_pause_shows_an_idle_actor_and_an_awaiting_one(spawn, line):
    workers = spawn(Worker)
    workers.initialized.get(60)
    stopped = debug.pause(workers.slice(hosts=1))
    assert "idle" in str(stopped)
    assert stopped.eval("scale(self.rank)") == {2: 20, 3: 30}
    pending = workers.work.call()
    assert lines(stopped.select(2).step())[2] in (line("start"), line("calls"))  # It may be there.
    debug.resume()
    pending.get(60)

    server = spawn(Server, name="server").slice(hosts=0, gpus=0)
    pending = server.serve.call_one(1)
    while "awaiting" not in str(stopped := debug.pause(server)):
        stopped.resume()
    assert lines(stopped) == {0: line("waits")}
    stopped.resume()
    server.serve.call_one(2)
    assert pending.get(60) == 2


def test_no_event_is_left_on_after_debugging(spawn):
    class Probe(Worker):
        @endpoint
        def events(self):
            import sys

            codes = (Worker.work.__code__, scale.__code__)
            return [sys.monitoring.get_events(0)] + [
                sys.monitoring.get_local_events(0, c) for c in codes
            ]

    probe = spawn(Probe).slice(hosts=0, gpus=0)
    with debug.break_at(probe, "work"):
        probe.work.call()
        stopped = debug.wait(timeout=60).next().step()
    stopped.resume()
    assert probe.events.call_one().get(60) == [0, 0, 0]
