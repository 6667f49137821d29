"""What a notebook says and offers when something goes wrong."""

import html
import json
import re

import pytest

from kernel_client import Kernel

WORKER = """import os
from viceroy.actor import Actor, current_rank, endpoint, this_host

class Worker(Actor):
    @endpoint
    def describe(self):
        return f"<b>{current_rank().rank}</b>"

    @endpoint
    def fail(self):
        left = 1 - current_rank().rank
        return 1 / left

    @endpoint
    def die(self):
        if current_rank().rank == 1:
            os.kill(os.getpid(), 9)

def spawn(name):
    return this_host().spawn_procs({"gpus": 2}).spawn(name, Worker)

workers = spawn("workers")
"""


@pytest.fixture(scope="module")
def kernel():
    with Kernel(setup=WORKER) as kernel:
        yield kernel


def offers(cell):
    """The line that its error gives to type, for each magic."""
    return {name: line for line, name in re.findall(r": (%(\w+).*)", cell.traceback)}


def buttons(cell):
    """The line that each button under its error runs."""
    (shown,) = [
        each["text/html"] for each in cell.displays if "<button" in each.get("text/html", "")
    ]
    found = re.findall(r"data-commandlinker-args='(.*?)'>(\w+)<", shown)
    return {label: json.loads(html.unescape(args))["args"]["text"] for args, label in found}


def test_an_error_offers_debug_and_replay_which_name_its_rank(kernel):
    assert "nothing has failed in this notebook" in kernel.execute("%replay").stderr
    failed = kernel.execute("workers.fail.call().get()")
    assert "viceroy replay" not in failed.traceback
    offered = offers(failed)
    assert buttons(failed)["Replay"] == offered["replay"]
    assert "left 0" in kernel.run(offered["debug"], answers=["print('left', left)", "q"]).stdout
    assert "reproduced: workers rank 1" in kernel.run(offered["replay"]).result

    # The command takes longer than a call may before its stopped ranks are announced.
    prompt = kernel.run("%replay --pdb", answers=["import time; time.sleep(1.5)", "q"])
    assert "workers rank 1" in prompt.stdout.splitlines()[1]
    assert "rank 0" not in prompt.stdout and prompt.stderr == ""


def test_debug_opens_the_error_that_it_stands_under_or_says_why_not(kernel):
    with_error = "__import__('viceroy.top').top.top(own).ranks[1].state"
    kernel.run("own = spawn('own')")
    first = buttons(kernel.execute("own.fail.call().get()"))
    assert kernel.run(with_error).result == "'failed'"
    assert "rank 1 failed; rank 0 idle" in kernel.run("%mesh").result
    assert "rank 1 failed" in kernel.run("%stacks own").result
    assert re.search(
        r"^own +1 .* failed", kernel.run("!viceroy ps --controller {os.getpid()}").stdout, re.M
    )
    kernel.execute("1 / 0")
    assert "own rank 1" in kernel.run(first["Debug"], answers=["q"]).stdout
    kernel.execute("own.fail.call().get()")
    assert "have failed again" in kernel.execute(first["Debug"]).stderr
    assert "has shown no error" in kernel.execute("%debug In[1]").stderr
    kernel.run("own.describe.call().get()")
    assert kernel.run(with_error).result == "'idle'"
    kernel.run("own.stop().get()")


def test_a_prompt_that_could_get_no_input_is_refused_with_its_magic(kernel):
    assert "use %replay" in kernel.execute("!viceroy replay a.vtrace --pdb").stderr
    other = "def say(cmd):\n    !echo {cmd} viceroy attach\nsay('hello')"
    assert "hello viceroy attach" in kernel.run(other).stdout


def test_a_killed_rank_is_reported_once_and_top_follows_its_successor(kernel):
    kernel.run("doomed = spawn('doomed')")
    kernel.run("%top doomed --interval 0.25")
    killed = kernel.execute("doomed.die.call().get()")
    assert "SIGKILL" in killed.traceback and list(offers(killed)) == ["replay"]
    assert buttons(killed)["Debug"] == offers(killed)["replay"] + " --pdb"
    refused = kernel.execute("%debug")
    assert "SIGKILL" in refused.stderr and "paused" not in refused.stderr

    def top_shows(words, *cells):  # An update belongs to the latest cell.
        return any(words in shown["text/plain"] for cell in cells for shown in cell.displays)

    kernel.wait_until(lambda: top_shows("1 dead", killed, refused))
    again = kernel.run("doomed = spawn('doomed')")
    kernel.wait_until(lambda: top_shows("(2 idle)", again))
    # Faults are shown in order, so the first has had its turn once a later one is shown.
    later = kernel.run("%top --stop\ndoomed.die.broadcast()")
    kernel.wait_until(lambda: "Unhandled fault" in later.stderr)
    assert killed.stderr == ""


def test_a_breakpoint_in_an_edited_class_says_why_it_will_not_stop(kernel):
    edited = WORKER.replace("<b>", "<i>").replace('workers = spawn("workers")', "")
    kernel.debug("initialize", adapterID="viceroy")
    assert kernel.debug("modules")["body"]["modules"]
    kernel.debug("attach")
    source = {"path": kernel.debug("dumpCell", code=edited)["body"]["sourcePath"]}
    original = {"path": kernel.debug("dumpCell", code=WORKER)["body"]["sourcePath"]}
    try:
        kernel.debug("setBreakpoints", source=original, breakpoints=[{"line": 11}])
        assert kernel.run("workers.describe.call().get()").stderr == ""
        kernel.debug("setBreakpoints", source=source, breakpoints=[{"line": 7}])
        said = kernel.run("workers.describe.call().get()").stderr
        assert "will not stop workers, which runs Worker as it was in Cell In[1]" in said
        assert kernel.run("workers.describe.call().get()").stderr == ""
        kernel.run(edited)
        assert "will not stop workers" in kernel.run("workers.describe.call().get()").stderr
    finally:
        kernel.debug("disconnect")


def test_a_value_mesh_is_a_table_of_text(kernel):
    [shown] = kernel.run("workers.describe.call().get()").displays
    assert "gpus</th>" in shown["text/html"] and "&lt;b&gt;1&lt;/b&gt;" in shown["text/html"]


def test_every_magic_has_help(kernel):
    listed = kernel.run(
        "print(*(name for name, magic in get_ipython().magics_manager.magics['line'].items() "
        "if magic.__module__.startswith('viceroy')))"
    )
    assert {"break", "mesh", "on", "replay", "runs", "top"} <= {*listed.stdout.split()}
    for name in listed.stdout.split():
        shown = kernel.run(f"%{name} --help")
        assert len(shown.stdout) > 40 and shown.stderr == "", name
    assert "on each rank" in kernel.run("%%on --help\npass").stdout
    assert "on each rank" in kernel.run("%%on --help").stdout
