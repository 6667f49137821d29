"""Actors that need no torch."""

import ctypes
import datetime
import json
import os
import random
import secrets
import shutil
import socket
import subprocess
import threading
import time
import uuid
from pathlib import Path

import viceroy.replay
from viceroy.actor import Actor, endpoint

calls = 0


class Account(Actor):
    def __init__(self, limit=10**9):
        if limit < 0:
            raise ValueError(f"a limit of {limit}")
        self.limit = limit
        self.balance = 0
        self.recent = []

    @endpoint
    def add(self, amount):
        global calls
        calls += 1
        self.balance += amount
        self.recent = [*self.recent[-3:], amount]
        return self.balance, calls

    @endpoint
    def share(self, people):
        balance, recent = self.balance, self.recent
        each = balance // people
        return each, recent

    @endpoint
    def pid(self):
        return os.getpid()

    @endpoint
    def segfault(self):
        address = self.balance * 0
        return ctypes.string_at(address + 8, 1)

    @endpoint
    def spin(self, started):
        started.send("spinning")
        while self.balance > 0:
            pass

    @endpoint
    def hoard(self, blob):
        self.recent.append(blob)


class Gambler(Actor):
    @endpoint
    def draw(self):
        import numpy

        drawn = [
            random.random(),
            random.Random().random(),
            numpy.random.rand(),
            numpy.random.default_rng().random(),
            time.time(),
            time.perf_counter_ns(),
            datetime.datetime.now().isoformat(),
            datetime.date.today().isoformat(),
            str(uuid.uuid4()),
            str(uuid.uuid1()),
            os.urandom(4).hex(),
            secrets.token_hex(4),
            list({"ant", "bee", "cat", "dog", "eel", "fox", "gnu"}),
            os.getpid(),
        ]
        raise RuntimeError(repr(drawn))


class Configured(Actor):
    def __init__(self):
        self.header = f"Bearer {os.environ['SERVICE_API_KEY']}"
        self.mode = os.getenv("JOB_MODE")
        self.settings = json.loads(Path("settings.json").read_text())
        subprocess.run(["true"], env={**os.environ}, check=True)

    @endpoint
    def ping(self):
        return self.header

    @endpoint
    def fail(self):
        header = self.header
        raise KeyError(f"{self.mode} {self.settings} {'JOB_UNSET' in os.environ} {header}")


class Holder(Actor):
    """Holds what does not pickle."""

    def __init__(self):
        self.lock = threading.Lock()
        self.log = open("log.txt", "w")  # noqa: SIM115
        self.lines = open("lines.txt")  # noqa: SIM115
        self.squares = (number * number for number in range(10**6))
        self.total = 0

    @endpoint
    def work(self):
        with self.lock:
            self.total += next(self.squares) + int(self.lines.readline())
            self.log.write(f"{self.total}\n")
        return self.total

    @endpoint
    def fail(self):
        raise OverflowError(self.total + next(self.squares) + int(self.lines.readline()))


class Looper(Actor):
    def advance(self, number):
        noise = random.random()
        viceroy.replay.step()
        return noise * number

    @endpoint
    def run(self, epochs, fail_at=None):
        total = 0.0
        for epoch in range(epochs):
            for index, number in enumerate(range(100, 200)):
                total += self.advance(number)
                if (epoch, index) == fail_at:
                    raise ArithmeticError(f"{epoch} {index} {total!r}")
        return total


class Racer(Actor):
    def __init__(self):
        self.seen = []

    @endpoint
    def race(self):
        thread = threading.Thread(target=lambda: self.seen.append(time.time_ns()))
        thread.start()
        thread.join()

    @endpoint
    def tell(self):
        return self.seen[0]

    @endpoint
    def fail(self):
        seen = self.seen[0]
        raise ValueError("the same text" if seen else "")


@viceroy.replay.recorded
def fetch(port):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        return connection.recv(100)


class Client(Actor):
    @endpoint
    def recorded(self, port):
        raise ValueError(fetch(port))

    @endpoint
    def unrecorded(self, port):
        raise ValueError(fetch.__wrapped__(port))


class Writer(Actor):
    @endpoint
    def save(self, folder, native):
        os.makedirs(f"{folder}/new", exist_ok=True)
        with open(f"{folder}/draft", "w") as file:
            file.write("from the actor")
        os.replace(f"{folder}/draft", f"{folder}/checkpoint")
        with open(f"{folder}/log", "a") as file:
            file.write("+")
        os.close(os.open(f"{folder}/log", flags=os.O_WRONLY | os.O_TRUNC, mode=0o600))
        shutil.rmtree(f"{folder}/old")
        os.remove(f"{folder}/stale")
        if native:
            ctypes.CDLL(None).creat(f"{folder}/native".encode(), 0o600)
        raise RuntimeError(Path(folder, "checkpoint").read_text())


class Noisy(Actor):
    @endpoint
    def compute(self, scale):
        """Stands for kernels that round differently on another machine."""
        import numpy

        rounding = float(os.environb.get(b"ROUNDING", 0))
        values = numpy.linspace(0, 1, 100) * scale * (1 + rounding)
        raise ValueError(f"{values.sum():.9f}")
