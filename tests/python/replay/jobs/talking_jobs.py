"""Actors that call others, and that interleave."""

import asyncio
import random

from viceroy.actor import Actor, ActorError, Channel, concurrent_endpoint, endpoint, this_host


class Server(Actor):
    @endpoint
    def roll(self):
        return random.random()

    @endpoint
    def refuse(self):
        raise PermissionError(random.random())

    @endpoint(explicit_response_port=True)
    def never(self, port):
        self.unanswered = port

    @endpoint
    def push(self, port):
        port.send(random.random())


class Caller(Actor):
    def __init__(self, server):
        self.server = server
        self.total = 0.0
        self.pending = None

    @endpoint
    def gather(self):
        seen = [self.server.roll.call_one().get()]
        try:
            self.server.refuse.call_one().get()
        except ActorError as error:
            seen += [repr(error.exception), error.ranks]
        try:
            self.server.never.call_one().get(timeout=0.05)
        except TimeoutError:
            seen.append("timed out")
        port, receiver = Channel.open()
        self.server.push.broadcast(port)
        seen.append(receiver.recv().get())
        raise RuntimeError(repr(seen))

    @endpoint
    def delegate(self):
        procs = this_host().spawn_procs()
        rolled = procs.spawn("helper", Server).roll.call_one().get()
        procs.stop().get()
        raise RuntimeError(rolled)

    @endpoint
    def prefetch(self):
        if self.pending is not None:
            self.total += self.pending.get()
        self.pending = self.server.roll.call_one()
        return self.total

    @endpoint
    def wait(self, started):
        answer = self.server.never.call_one()
        started.send("waiting")
        return answer.get()


class Bank(Actor):
    """Checks the balance, waits, and only then takes from it."""

    def __init__(self, server):
        self.server = server
        self.balance = 100
        self.events = []
        self.checked = asyncio.Barrier(3)

    @concurrent_endpoint
    async def withdraw(self, name, amount):
        if amount > self.balance:
            return
        await self.checked.wait()
        for _ in range(3):
            await asyncio.sleep(await self.server.roll.call_one() / 100)
            self.events.append(name)
        try:
            await asyncio.wait_for(self.server.never.call_one().as_asyncio(), 0.01)
        except TimeoutError:
            self.events.append(await asyncio.to_thread(str.upper, name))
        self.balance -= amount
        assert self.balance >= 0, self.events


class Ticker(Actor):
    def __init__(self):
        self.ticks = 0
        self.task = asyncio.get_running_loop().create_task(self.tick())

    async def tick(self):
        while True:
            await asyncio.sleep(0.002)
            self.ticks += 1

    @endpoint
    async def read(self):
        await asyncio.sleep(0)
        return self.ticks

    @endpoint
    async def fail(self):
        raise ValueError(self.ticks)
