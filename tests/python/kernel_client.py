"""A small blocking client for tests that drive a real kernel.

@pytest.fixture(scope="module")
def kernel():
    with Kernel() as kernel:
        yield kernel

assert kernel.run("1 + 1").result == "2"
assert kernel.execute("1 / 0").error["ename"] == "ZeroDivisionError"
assert "3" in kernel.run("%attach workers 0", answers=["p x", "c"]).stdout
cell = kernel.start("slow()"); kernel.wait_until(lambda: cell.stdout); kernel.interrupt()
"""

import os
import re
import tempfile
import time
from collections import defaultdict, deque

import zmq
from jupyter_client import KernelManager

TIMEOUT = 120


def plain(text):
    """Without its colours."""
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


class Cell:
    """All that has come so far in answer to one request, even after its end."""

    def __init__(self):
        self.messages = []
        self.reply = None
        self.prompts = []
        self.answers = deque()

    def contents(self, *types):
        return [message["content"] for message in self.messages if message["msg_type"] in types]

    def _stream(self, name):
        return "".join(part["text"] for part in self.contents("stream") if part["name"] == name)

    @property
    def stdout(self):
        return self._stream("stdout")

    @property
    def stderr(self):
        return self._stream("stderr")

    @property
    def displays(self):
        """The MIME bundles of displays, their updates and the result, in order."""
        shown = self.contents("display_data", "update_display_data", "execute_result")
        return [content["data"] for content in shown]

    @property
    def result(self):
        """The text of the cell's value, if it has one."""
        return next(
            (shown["data"]["text/plain"] for shown in self.contents("execute_result")), None
        )

    @property
    def error(self):
        return self.reply if self.reply and self.reply.get("status") == "error" else None

    @property
    def traceback(self):
        return plain("\n".join(line for e in self.contents("error") for line in e["traceback"]))

    @property
    def idle(self):
        return {"execution_state": "idle"} in self.contents("status")

    @property
    def done(self):
        return self.reply is not None and self.idle


class Kernel:
    def __init__(self, name="viceroy", env=None, setup=None, **options):
        """`setup` is a cell that is run first, and again in the kernel that replaces a hung one."""
        self.setup = setup
        self._home = tempfile.TemporaryDirectory(prefix="ipython-")
        self._cells = defaultdict(Cell)
        self._seq = 0
        self.events = []
        """Debug events that `event` has not taken yet."""
        self.manager = KernelManager(kernel_name=name)
        env = {**os.environ, "IPYTHONDIR": self._home.name, **(env or {})}
        self.manager.start_kernel(env=env, **options)
        self.client = self.manager.client()
        self.client.start_channels(hb=False)
        try:
            self._begin()
        except BaseException:
            self.close()
            raise

    def _begin(self):
        self.client.wait_for_ready(TIMEOUT)
        setup, self.setup = self.setup, None  # A setup that hangs is not tried again.
        if setup:
            self.run(setup)
        self.setup = setup

    def restart(self, now=False):
        self.manager.restart_kernel(now=now)
        self.events.clear()
        self._begin()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel()
        self._home.cleanup()

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def interrupt(self):
        self.manager.interrupt_kernel()

    def start(self, code, answers=(), **options):
        """Sends a cell and returns at once. `answers` are given to its prompts, in order."""
        cell = self._cells[self.client.execute(code, **options)]
        cell.answers.extend(answers)
        return cell

    def finish(self, cell):
        self.wait_until(lambda: cell.done)
        return cell

    def execute(self, code, answers=(), **options):
        """Runs a cell to its end, which may be an error."""
        return self.finish(self.start(code, answers, **options))

    def run(self, code, answers=(), **options):
        """Runs a cell that must succeed."""
        cell = self.execute(code, answers, **options)
        assert cell.reply["status"] == "ok", f"{cell.reply}\n{cell.traceback}\n{cell.stderr}"
        return cell

    def send(self, message_type, content, channel="shell", buffers=()):
        message = self.client.session.msg(message_type, content)
        message["buffers"] = list(buffers)
        getattr(self.client, f"{channel}_channel").send(message)
        return self._cells[message["msg_id"]]

    def request(self, message_type, content, channel="shell"):
        """The content of the reply."""
        return self.finish(self.send(message_type, content, channel)).reply

    def debug(self, command, **arguments):
        """The response to a request of the debug protocol."""
        self._seq += 1
        request = {"type": "request", "seq": self._seq, "command": command, "arguments": arguments}
        return self.request("debug_request", request, "control")

    def event(self, name):
        """Waits for a debug event, takes it and returns its body."""
        found = self.wait_until(lambda: [event for event in self.events if event["event"] == name])
        self.events.remove(found[0])
        return found[0].get("body")

    def wait_until(self, condition, timeout=TIMEOUT):
        """Takes in the kernel's messages until `condition()` is true, and returns its value.

        A kernel that hangs or dies is replaced, so that the tests that share it do not all fail."""
        deadline = time.monotonic() + timeout
        names = ("iopub", "shell", "control", "stdin")
        channels = {name: getattr(self.client, f"{name}_channel") for name in names}
        poller = zmq.Poller()
        for channel in channels.values():
            poller.register(channel.socket, zmq.POLLIN)
        while not (value := condition()):
            if time.monotonic() >= deadline:
                self._give_up("timed out")
            if not poller.poll(1000) and not self.manager.is_alive():
                self._give_up("the kernel died")
            for name, channel in channels.items():
                for _ in range(100):
                    if not channel.msg_ready():
                        break
                    self._take(name, channel.get_msg())
        return value

    def _take(self, channel, message):
        cell = self._cells[(message["parent_header"] or {}).get("msg_id")]
        if message["msg_type"] == "debug_event":
            self.events.append(message["content"])
        elif channel == "iopub":
            cell.messages.append(message)
        elif channel == "stdin":
            cell.prompts.append(message["content"])
            if cell.answers:
                self.client.input(cell.answers.popleft())
        else:
            cell.reply = message["content"]

    def _give_up(self, why):
        cells = list(self._cells.values())[-2:]
        heard = [(c.stdout[-1000:], c.stderr[-1000:], c.traceback, c.prompts[-1:]) for c in cells]
        self.restart(now=True)
        raise AssertionError(f"{why}; last heard: {heard}")
